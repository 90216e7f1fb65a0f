"""Classes that the pinned pickles name. They must stay here, and compute what they do now."""

from torch import nn


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 2)

    def forward(self, feats):
        return self.project(feats["single"] + feats["pair"].mean(2)).mean(1)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(2, True)

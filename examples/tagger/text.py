"""Hidden characters in the documentation that ships with Python."""

from pydoc_data.topics import topics

import torch

from .data import Item, TaggingData

HIDDEN = 0


class HiddenCharacters(TaggingData):
    """The paragraphs of `pydoc_data.topics`, with every fifth held out for testing.

    Args:
        batch_size: A micro-batch has room for this many paragraphs of the mean length.
        hidden_share: The chance that a character is hidden. Each paragraph hides at least one.
        draws: How often each training paragraph appears, with other characters hidden.
    """

    title = "Hidden characters in Python's documentation"

    def __init__(self, batch_size: int = 16, hidden_share: float = 0.15, draws: int = 3) -> None:
        super().__init__(batch_size)
        found = [part.strip() for name in sorted(topics) for part in topics[name].split("\n\n")]
        # Topics repeat one another, which would put test paragraphs into the training set.
        paragraphs = [paragraph for paragraph in dict.fromkeys(found) if len(paragraph) >= 3]
        ids = {letter: i for i, letter in enumerate(sorted(set("".join(paragraphs))), HIDDEN + 1)}
        self.vocabulary = self.classes = len(ids) + 1
        generator = torch.Generator().manual_seed(0)

        def hide(paragraph: str) -> Item:
            labels = torch.tensor([ids[letter] for letter in paragraph])
            chance = torch.rand(len(labels), generator=generator)
            hidden = chance <= max(hidden_share, chance.min().item())
            return Item(labels.masked_fill(hidden, HIDDEN), labels, hidden)

        self.test = [hide(paragraph) for paragraph in paragraphs[::5]]
        self.train = [
            hide(text) for _ in range(draws) for i, text in enumerate(paragraphs) if i % 5
        ]

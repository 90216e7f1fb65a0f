"""A small training problem, cut unevenly over micro-batches and ranks, and its uncut solution."""

import torch
from torch import nn
from torch.nn import functional as F

import masked_layers as ml

ACCUMULATE, MICRO_BATCHES, CLIP = 3, 11, 0.25  # so the last window is short
WINDOWS = [
    range(i, min(i + ACCUMULATE, MICRO_BATCHES)) for i in range(0, MICRO_BATCHES, ACCUMULATE)
]


def build_model(sparse=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(9, 6, sparse=sparse), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4)
    )
    model[1].bias.requires_grad_(False)
    return model.double()


def build_optimizer(parameters):
    return torch.optim.SGD([p for p in parameters if p.requires_grad], lr=0.5, momentum=0.9)


def micro_batch(rank, number):
    """The very first is empty, rank 1 is empty in window 1, and all ranks are in window 2."""
    generator = torch.Generator().manual_seed(100 * rank + number)
    tokens = torch.randint(9, (1 + (rank + number) % 3, 7), generator=generator)
    lengths = torch.randint(1, 8, (len(tokens),), generator=generator)
    if (rank, number) == (0, 0) or (rank == 1 and number in WINDOWS[1]) or number in WINDOWS[2]:
        lengths.zero_()
    return tokens, ml.lengths_to_mask(lengths, 7)


def token_tally(logits, tokens, mask):
    return ml.masked_cross_entropy(logits, tokens % 4, mask, reduction="tally")


def pair_errors(logits):
    return (logits[:, :, None, 0] - logits[:, None, :, 1] - 1).square()


def penalty(model):
    return 0.01 * model[3].weight.square().sum()


def uncut_run(ranks, terms=False, clip=CLIP, skip=(), windows=WINDOWS):
    """The parameters after training on whole windows with torch alone, and each window's tally."""
    model = build_model()
    optimizer, tallies = build_optimizer(model.parameters()), []
    for step, window in enumerate(windows):
        parts = [micro_batch(rank, number) for rank in ranks for number in window]
        tokens, mask = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        logits = model(tokens)
        total = F.cross_entropy(logits[mask], tokens[mask] % 4, reduction="sum")
        loss = total / mask.sum().clamp_min(1)
        if terms:
            pairs = pair_errors(logits)[mask[:, :, None] & mask[:, None]]
            loss = loss + pairs.sum() / max(len(pairs), 1) + penalty(model)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        if step not in skip:
            optimizer.step()
        tallies.append([total.item(), mask.sum().item()])
    return flat(model), tallies


def window_weights(masks):
    return {
        "token": sum(mask.sum() for mask in masks),
        "pair": sum(ml.pair_mask(mask).sum() for mask in masks),
        "penalty": len(masks),
    }


def scaled_terms(scales, model, logits, tokens, mask):
    return (
        scales["token"] * token_tally(logits, tokens, mask).total
        + scales["pair"] * ml.Tally.of(pair_errors(logits), ml.pair_mask(mask)).total
        + scales["penalty"] * penalty(model)
    )


def count(batch):
    """An empty batch names no pairs at all."""
    _, mask = batch
    pairs = {"pair": mask.sum(1).square().sum()} if mask.any() else {}
    return {"token": mask.sum(), "penalty": 1, **pairs}


def term_tallies(bias, logits, tokens, mask):
    """The three terms of `uncut_run(terms=True)`, the last one being given."""
    pairs = ml.Tally.of(pair_errors(logits), ml.pair_mask(mask))
    terms = {"token": token_tally(logits, tokens, mask), "penalty": ml.Tally(bias, 1)}
    return terms | ({"pair": 0.5 * (pairs * 2)} if mask.any() else {})


def flat(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([parameter.detach().flatten() for parameter in whole])


def distance(first, second):
    return (first - second).abs().max().item()

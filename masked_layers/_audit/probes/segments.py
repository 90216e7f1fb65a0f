"""A packed document, with other content in the documents beside it."""

from dataclasses import replace

import torch
from torch import Tensor

from ..batch import Sample
from ..blame import blame
from ..region import Region
from .lab import Lab

_MOST_DOCUMENTS = 3  # of a row: its first, its last and one between show a leak in either direction


def run(lab: Lab, sample: Sample, segments: Tensor) -> None:
    ids = segments[sample.number].where(sample.region.mask, -1)
    documents = ids[ids >= 0].unique().tolist()
    if len(documents) < 2:
        return
    chosen = torch.linspace(0, len(documents) - 1, _MOST_DOCUMENTS, device="cpu").long().unique()
    for number in chosen.tolist():
        document = replace(sample, region=Region(ids == documents[number]))
        if not document.has_content:
            return lab.findings.skip("segments", "no input has content that could be changed")
        base = lab.record(document, {})
        root = lab.trace(document.refilled(), lab.comparison(base))
        # An output that is pooled over the row shows no document, so the last that does stands in.
        for call in root.walk():
            for key in [
                key for key in call.errors if ids.numel() not in base.recording.tensors[key].shape
            ]:
                del call.errors[key]
        if root.error("output") is None:
            inner = [error for call in root.children if (error := call.error("output")) is not None]
            if not inner:
                return lab.findings.skip("segments", "no output has a position for each token")
            root.errors[root.key("output", "")] = inner[-1]
        found = (
            [(call, call.error("output")) for call in blame(root)] if root.error("output") else []
        )
        lab.findings.note(sample.number, "segments", found)

"""Recording one forward pass, and comparing another with it."""

import math
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._core.dtypes import widest_float
from .region import FILL_VALUE_SIZE, Reading, Region
from .trace import Call, Key, Observer

Shapes = dict[Key, torch.Size]
Rows = Callable[[Key, Tensor], Iterable[Tensor]]  # what may be one sample's part of an activation

# About a thousand units of rounding in float32, and ten in half precision: what deep models gather.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_SMALLEST_WHOLE_FILL = 100  # a whole number this large that never changes is a fill too
_OUTLIER = 30  # times the next largest value: beyond it, fills are left out of a tensor's size
_ORDINARY = 8  # times the median, which the largest of many normal values stays below
_CANCELLATION = 4  # units of rounding that are left when values of the typical size cancel
_MOST_NOISE, _MOST_NOISE_OF_LARGE_VALUES = (
    1e-4,
    5e-7,
)  # so that a coarse dtype hides no whole output


def _buffers(call: Call) -> dict[str, Tensor]:
    return dict(call.module.named_buffers(recurse=False)) if call.module.training else {}


def _has_fractions(tensor: Tensor) -> bool:
    """Masks, counts, fills and zeros have none, and are not rounded."""
    return tensor.is_floating_point() and bool(tensor.frac().nan_to_num(0, 0, 0).any())


class Recording(Observer):
    """Copies of the tensors of every call, and how much rounding to expect of them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[Key, Tensor] = {}
        self.tolerance = _TOLERANCES[torch.float64]
        self.noise = 0.0  # a tensor this small is what rounding leaves of a cancellation
        self.has_telling_output = False
        self._latest: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        self._store(call, "input", inputs)

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        self._store(call, "output", outputs)
        self._store(call, "buffer", _buffers(call))
        if not call.path:
            self.has_telling_output = any(map(_has_fractions, outputs.values()))

    def shapes(self) -> Shapes:
        return {key: tensor.shape for key, tensor in self.tensors.items()}

    def _store(self, call: Call, role: str, tensors: dict[str, Tensor]) -> None:
        for place, tensor in tensors.items():
            # One module's output is the next one's input, so most tensors come by several times.
            source, copy = self._latest.get(id(tensor), (None, tensor))
            if source is None or source() is not tensor or not torch.equal(copy, tensor):
                copy = tensor.clone()
                self._latest[id(tensor)] = (weakref.ref(tensor), copy)
                if role != "buffer":
                    self._expect_rounding(torch.view_as_real(copy) if copy.is_complex() else copy)
            self.tensors[call.key(role, place)] = copy

    def _expect_rounding(self, tensor: Tensor) -> None:
        if not (tensor.is_floating_point() and _has_fractions(tensor.float())):
            return
        dtype = tensor.dtype
        if dtype == torch.float32 and tensor.is_cuda:  # TF32 has the precision of float16
            dtype = torch.float16
        tolerance = _TOLERANCES.get(dtype, _TOLERANCES[torch.bfloat16])
        self.tolerance = max(self.tolerance, tolerance)
        sizes, eps = tensor.float().abs(), torch.finfo(dtype).eps
        typical = sizes.where(sizes < FILL_VALUE_SIZE, 0).mean().item()
        # Inputs in large units must not drown a small output.
        capped = min(typical, 1) * max(eps, min(tolerance, _MOST_NOISE))
        self.noise = max(
            self.noise, capped, typical * min(_CANCELLATION * eps, _MOST_NOISE_OF_LARGE_VALUES)
        )


class Outline(Observer):
    """The shapes of the tensors of every call."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: Shapes = {}

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        self.shapes |= {call.key("input", place): t.shape for place, t in inputs.items()}

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        self.shapes |= {call.key("output", place): t.shape for place, t in outputs.items()}


class Constants(Observer):
    """Finds the tensors that are as in a recording although the sample's values are not."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.keys: set[Key] = set()
        self._recording = recording
        self._calls_with_values: set[int] = set()

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        self.keys.update(self._unchanged(call, "input", inputs))

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        unchanged = self._unchanged(call, "output", outputs)
        if len(unchanged) < len(outputs):
            self._calls_with_values.add(id(call))
        elif any(id(child) in self._calls_with_values for child in call.children):
            # The values cancelled, as in the mean of what was normalised. That makes no table.
            self._calls_with_values.add(id(call))
            unchanged = [key for key in unchanged if not _has_fractions(outputs[key.place])]
        self.keys.update(unchanged)

    def _unchanged(self, call: Call, role: str, tensors: dict[str, Tensor]) -> list[Key]:
        new = {call.key(role, place): tensor for place, tensor in tensors.items()}
        old = self._recording.tensors
        return [key for key in new if key in old and torch.equal(old[key], new[key])]


class Comparison(Observer):
    """Sets the errors of each call against a recording, over the valid positions only.

    `unpadded` has the shapes of the unpadded run, if there was one. `is_cropped` says that the
    recording is that run. With `rows`, the run that is compared is a whole batch.
    """

    def __init__(
        self,
        recording: Recording,
        region: Region,
        unpadded: Shapes,
        tolerance: float | None,
        is_cropped: bool = False,
        rows: Rows = lambda _, tensor: [tensor],
    ) -> None:
        super().__init__()
        self.readings: dict[Key, Reading] = {}  # those that fit the model's outputs best
        self._recording, self._region, self._unpadded = recording, region, unpadded
        self._too_long: set[Key] = set()
        self._is_cropped, self._rows = is_cropped, rows
        self._tolerance = recording.tolerance if tolerance is None else tolerance
        self._noise = recording.noise * self._tolerance / recording.tolerance

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        self._measure(call, "input", inputs)

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        self._measure(call, "output", outputs)
        self._measure(call, "buffer", _buffers(call))

    def _measure(self, call: Call, role: str, tensors: dict[str, Tensor]) -> None:
        for place, tensor in tensors.items():
            key = call.key(role, place)
            errors = [self._compare(key, row) for row in self._rows(key, tensor)]
            if known := [error for error in errors if error is not None]:
                call.errors[key] = min(known)
                call.has_wrong_length |= role == "output" and key in self._too_long

    def _compare(self, key: Key, new: Tensor) -> float | None:
        old, is_buffer = self._recording.tensors.get(key), key.role == "buffer"
        if old is None or (old.shape != new.shape and (is_buffer or not self._is_cropped)):
            return None
        if is_buffer:
            return self._error(old, new)
        best = None
        for reading in self._region.readings(new.shape, self._unpadded.get(key)):
            error = self._error(reading.take(old, padded=not self._is_cropped), reading.take(new))
            if error is not None and (best is None or error < best):
                best = error
                if not key.path:
                    self.readings[key] = reading
            if error == 0:
                # The model's own outputs get a closer look, in lengths.py.
                if self._is_cropped and key.path and (error := reading.surplus(old, new)):
                    self._too_long.add(key)
                return error
        return best

    def _error(self, old: Tensor, new: Tensor) -> float | None:
        """The largest difference relative to its entry's scale, or 0 if it is rounding."""
        if old.is_complex():
            old, new = torch.view_as_real(old), torch.view_as_real(new)
        is_exact = not old.is_floating_point()
        old, new = (tensor.to(widest_float(tensor.device)) for tensor in (old, new))
        if old.isnan().all():
            return None
        agrees = (old == new) | (old.isnan() & new.isnan())
        if agrees.all():
            return 0.0
        differences = (old - new).abs().masked_fill(agrees, 0).nan_to_num(math.inf, math.inf)
        sizes = old.abs().nan_to_num(0, 0, 0)
        error = (differences / sizes.clamp_min(_ordinary_size(sizes, agrees) or 1)).max().item()
        is_noise = sizes.max() + differences.max() <= self._noise
        if not sizes.any():
            return 0.0 if is_noise and not is_exact else error
        return error if is_exact or not (is_noise or error <= self._tolerance) else 0.0


def _ordinary_size(sizes: Tensor, agrees: Tensor) -> float:
    """The largest size, but for outliers and fills. Against those, any leak would look small."""
    largest = sizes.max().item()
    if largest <= 1:
        return largest
    is_fill = (sizes >= FILL_VALUE_SIZE) | (
        agrees & (sizes >= _SMALLEST_WHOLE_FILL) & (sizes.frac() == 0)
    )
    others = sizes[~is_fill & (sizes > 0)]
    if not len(others) or _OUTLIER * others.max() > largest:
        others = sizes[sizes > 0]
    upper_median = -others.neg().median().item()
    return min(largest, max(_ORDINARY * upper_median, 1))

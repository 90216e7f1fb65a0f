"""Recording one forward pass, and comparing another with it."""

import math
import weakref

import torch
from torch import Tensor

from .._core.dtypes import widest_float
from .region import Region, take
from .trace import Call, Observer

Key = tuple[str, int, str, str]  # module path, call number, role, place in the nested value
Shapes = dict[Key, torch.Size]

_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FILL_VALUE_SIZE = 1e4  # from here on, a value is taken for a stand-in for infinity


def key_of(call: Call, role: str, place: str) -> Key:
    return call.path, call.number, role, place


def _buffers(call: Call) -> dict[str, Tensor]:
    return dict(call.module.named_buffers(recurse=False)) if call.module.training else {}


def _magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value."""
    return tensor.abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0.0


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
            floats = [tensor for tensor in outputs.values() if tensor.is_floating_point()]
            self.has_telling_output = any(map(_magnitude, floats))

    def shapes(self) -> Shapes:
        return {key: tensor.shape for key, tensor in self.tensors.items()}

    def _store(self, call: Call, role: str, tensors: dict[str, Tensor]) -> None:
        for place, tensor in tensors.items():
            # One module's output is the next one's input, so most tensors come by several times.
            source, copy = self._latest.get(id(tensor), (None, tensor))
            if source is None or source() is not tensor or not torch.equal(copy, tensor):
                copy = tensor.clone()
                self._latest[id(tensor)] = (weakref.ref(tensor), copy)
                if role != "buffer" and copy.is_floating_point() and copy.numel():
                    self._expect_rounding(copy)
            self.tensors[key_of(call, role, place)] = copy

    def _expect_rounding(self, tensor: Tensor) -> None:
        dtype = tensor.dtype
        if dtype == torch.float32 and tensor.is_cuda:  # TF32 has the precision of float16
            dtype = torch.float16
        tolerance = _TOLERANCES.get(dtype, _TOLERANCES[torch.bfloat16])
        self.tolerance = max(self.tolerance, tolerance)
        sizes = tensor.float().abs()
        typical = sizes.where(sizes < _FILL_VALUE_SIZE, 0).mean().item()
        self.noise = max(self.noise, typical * max(torch.finfo(dtype).eps, min(tolerance, 1e-4)))


class Comparison(Observer):
    """Sets the errors of each call against a recording, over the valid positions only.

    `unpadded` has the shapes of the unpadded run, if there was one. `is_cropped` says that the
    recording is that run.
    """

    def __init__(
        self,
        recording: Recording,
        region: Region,
        unpadded: Shapes,
        tolerance: float | None,
        is_cropped: bool = False,
    ) -> None:
        super().__init__()
        self._recording, self._region, self._unpadded = recording, region, unpadded
        self._is_cropped = is_cropped
        self._tolerance = recording.tolerance if tolerance is None else tolerance
        self._noise = recording.noise * self._tolerance / recording.tolerance

    def enter(self, call: Call, inputs: dict[str, Tensor]) -> None:
        call.input_error = self._worst(call, "input", inputs)

    def leave(self, call: Call, outputs: dict[str, Tensor]) -> None:
        call.output_error = self._worst(call, "output", outputs)
        call.buffer_error = self._worst(call, "buffer", _buffers(call))

    def _worst(self, call: Call, role: str, tensors: dict[str, Tensor]) -> float | None:
        errors = [self._compare(key_of(call, role, place), new) for place, new in tensors.items()]
        return max((error for error in errors if error is not None), default=None)

    def _compare(self, key: Key, new: Tensor) -> float | None:
        old = self._recording.tensors.get(key)
        if old is None or (old.shape != new.shape and (key[2] == "buffer" or not self._is_cropped)):
            return None
        if key[2] == "buffer":
            return self._error(old, new)
        errors = [
            self._error(take(old, picks, padded=not self._is_cropped), take(new, picks))
            for picks in self._region.readings(new.shape, self._unpadded.get(key))
        ]
        return min((error for error in errors if error is not None), default=None)

    def _error(self, old: Tensor, new: Tensor) -> float | None:
        """The largest difference relative to the largest old value, or 0 if it is rounding."""
        if old.is_complex():
            old, new = torch.view_as_real(old), torch.view_as_real(new)
        is_exact = not old.is_floating_point()
        old, new = (tensor.to(widest_float(tensor.device)) for tensor in (old, new))
        if old.isnan().all():
            return None
        agrees = (old == new) | (old.isnan() & new.isnan())
        difference = (
            (old - new).abs().masked_fill(agrees, 0).nan_to_num(math.inf, math.inf).max().item()
        )
        scale = _magnitude(old)
        is_rounding = difference <= self._tolerance * scale or scale + difference <= self._noise
        if not difference or (is_rounding and not is_exact):
            return 0.0
        return difference / (scale or 1)


def blame(call: Call) -> list[Call]:
    """The innermost calls in `call` whose output differs although their inputs agree.

    A difference inside a call whose own output agrees did no harm, and is passed over.
    """
    sources = [child for child in call.children if child.output_error and not child.input_error]
    inner = [culprit for source in sources for culprit in blame(source)]
    return inner or ([call] if call.output_error else [])

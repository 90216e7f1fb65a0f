"""Running samples side by side: each in a thread of its own, one at a time, until they meet."""

import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from ..trust.places import Place
from ..trust.state import State
from .refusal import LoopError


class Request(NamedTuple):
    """What a sample brings to a meeting."""

    key: Any  # which is the same for all that belong to one meeting
    hold: Callable[[Sequence[Any]], Sequence[Any]]  # from the samples' parts to their answers
    part: Any


Meet = Callable[[Request], Any]
Job = Callable[[Meet], Any]


def _modes_here(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """Returns a context that gives another thread the settings that belong to this one."""
    kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    default, stream = (
        torch.get_default_device(),
        device.type == "cuda" and torch.cuda.current_stream(device),
    )

    @contextmanager
    def modes() -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode(is_inference))
            undo.enter_context(torch.set_grad_enabled(has_grad))
            undo.enter_context(torch.autocast(*autocast))
            if default != torch.get_default_device():
                undo.enter_context(default)
            if stream:
                undo.enter_context(torch.cuda.device(device))
                undo.enter_context(torch.cuda.stream(stream))
            yield

    return modes


class _StoppedError(BaseException):
    """Ends a sample's thread, since another sample has failed."""


class _Sample:
    def __init__(self, job: Job, device: torch.device, state: State) -> None:
        self._job, self._device, self.state = job, device, state
        self._go, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self.request: Request | None = None
        self.modes = _modes_here(device)  # in which it waits
        self.answer: Any = None
        self.result: Any = None
        self.error: BaseException | None = None
        self._is_stopped = False
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=(self._main,), daemon=True)
        self._thread.start()

    def _main(self) -> None:
        try:
            self._wait()
            with self.modes():
                self.result = self._job(self._meet)
        except BaseException as error:
            self.error = error
        finally:
            self.request = None
            self._back.release()

    def _wait(self) -> None:
        self._go.acquire()
        if self._is_stopped:
            raise _StoppedError

    def _meet(self, request: Request) -> Any:
        self.request, self.modes = request, _modes_here(self._device)
        self._back.release()
        self._wait()
        return self.answer

    def take_a_turn(self) -> None:
        """It finds the model as it has left it, whatever the others have changed since."""
        self.state.restore()
        self._go.release()
        self._back.acquire()
        if self.error is not None:
            raise self.error
        self.state = State(self.state.places)

    def stop(self) -> None:
        self._is_stopped = True
        self._go.release()
        self._thread.join()


def side_by_side(
    jobs: Mapping[int, Job], effects: Sequence[Place], device: torch.device
) -> dict[int, Any]:
    """Each sample finds `effects` as the call has found them, and the last one's changes stay."""
    start = State(effects)
    with ExitStack() as undo:
        samples = {row: _Sample(job, device, start) for row, job in jobs.items()}
        for sample in samples.values():
            undo.callback(sample.stop)
        while True:
            for sample in samples.values():
                sample.take_a_turn()
            requests: list[Any] = [sample.request for sample in samples.values()]
            if not any(requests):
                return {row: sample.result for row, sample in samples.items()}
            if None in requests or len({request.key for request in requests}) > 1:
                raise LoopError(
                    "its samples do not all reach the same batch norms and sharded layers"
                )
            with sample.modes():
                answers = requests[0].hold([request.part for request in requests])
            for sample, answer in zip(samples.values(), answers, strict=True):
                sample.answer = answer


def in_turn(jobs: Mapping[int, Job], effects: Sequence[Place]) -> dict[int, Any]:
    """As `side_by_side`, for samples that meet nobody. A meeting is then held for one."""
    start, results = State(effects), dict[int, Any]()
    for row, job in jobs.items():
        if results:
            start.restore()
        results[row] = job(lambda request: request.hold([request.part])[0])
    return results

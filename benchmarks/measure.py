"""Interleaved timing, peak memory, and counts of launches and bytes."""

import random
import re
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from math import prod

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Job = Callable[[], object]

MIN_SAMPLE_SECONDS = 0.002


def _time(job: Job, repeats: int, device: torch.device) -> float:
    if device.type == "cuda":
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize(device)
        begin.record()
        for _ in range(repeats):
            job()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / 1e3 / repeats
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    wait()
    return (time.perf_counter() - start) / repeats


def race(
    jobs: Mapping[str, Job], device: torch.device, seconds: float, min_rounds: int = 9
) -> dict[str, float]:
    """The seconds of each job. Every round runs all of them, in a new order.

    A time is the lower quartile of the rounds, since other tenants of a machine only add to it.
    """
    repeats = {}
    for name, job in jobs.items():
        job()  # compiles and warms up
        repeats[name] = max(1, round(MIN_SAMPLE_SECONDS / _time(job, 1, device)))
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    shuffler, deadline, rounds = random.Random(0), time.perf_counter() + seconds, 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name in shuffler.sample(list(jobs), len(jobs)):
            samples[name].append(_time(jobs[name], repeats[name], device))
        rounds += 1
    return {name: sorted(times)[len(times) // 4] for name, times in samples.items()}


def peak_bytes(job: Job, device: torch.device) -> int:
    """The most tensor memory that the job holds at once, beyond its inputs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))


class _Traffic(TorchDispatchMode):
    launches = moved = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not (func.is_view or re.search("empty|unsafe_view|promote_types", func.__name__)):
            self.launches += 1
            for tensor in tree_leaves((args, kwargs, result)):
                if isinstance(tensor, torch.Tensor):
                    axes = zip(tensor.shape, tensor.stride(), strict=True)
                    self.moved += prod(size for size, step in axes if step) * tensor.itemsize
        return result


def launches_and_bytes(job: Job) -> tuple[int, int]:
    """Each of torch's operations but views counts once, and moves all its inputs and outputs."""
    with _Traffic() as traffic:
        job()
    return traffic.launches, traffic.moved

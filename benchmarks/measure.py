"""Interleaved timing, and peak memory."""

import random
import time
from collections.abc import Callable, Mapping
from itertools import accumulate

import torch

Job = Callable[[], object]

MIN_SAMPLE_SECONDS = 0.002


def _time(job: Job, repeats: int, device: torch.device) -> float:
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

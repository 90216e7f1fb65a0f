"""Running a function in real processes, joined by gloo on loopback, with a time limit."""

import os
import socket
import sys
import time
import warnings
from datetime import timedelta

import torch
from torch import distributed as dist

TIME_LIMIT = 180
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


# Importing these takes each new process far longer than its work.
torch.multiprocessing.set_forkserver_preload(["pytest", "torch._dynamo", "lightning"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(rank, function, size, folder, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    limit = timedelta(seconds=TIME_LIMIT)
    dist.init_process_group("gloo", f"file://{folder}/store", limit, size, rank)
    torch.save(function(rank, size, *arguments), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(function, size, folder, *arguments):
    """What `function(rank, size, *arguments)` returns on each rank."""
    group = torch.multiprocessing.start_processes(
        _main, (function, size, folder, arguments), size, join=False, start_method="forkserver"
    )
    deadline = time.monotonic() + TIME_LIMIT
    try:
        while not group.join(timeout=1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in group.processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]

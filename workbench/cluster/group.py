"""Run one function in several processes that can reach each other through `torch.distributed`."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import as_completed
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from workbench.bench.process import start_process
from workbench.errors import WorkbenchError, whole_number

T = TypeVar("T")
MOST_PROCESSES = 16
LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}


def _as_member(store: Path, rank: int, count: int, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    import torch
    from threadpoolctl import threadpool_limits

    if sys.platform in LOOPBACK_INTERFACES:  # otherwise gloo listens on the machine's network address
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACES[sys.platform]
    torch.set_num_threads(1)
    threadpool_limits(1)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore(str(store), count), rank=rank, world_size=count
    )
    result = function(*arguments)
    torch.distributed.barrier()  # a process that left early would break the others' last exchange
    return result


def in_processes(count: int, function: Callable[..., T], *arguments: Any) -> list[T]:
    """Call `function(*arguments)` in `count` new processes with one thread each, and return their results by rank.

    The function may be defined in a notebook. If one process fails, the others are ended, and its error is raised.
    """
    whole_number("The number of processes", count, 1, MOST_PROCESSES)
    if not callable(function):
        raise WorkbenchError(f"in_processes takes a number and then a function, not {function!r:.60}.")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        pools = [start_process(stack)[0] for _ in range(count)]
        store = Path(folder, "store")
        calls = [pool.submit(_as_member, store, rank, count, function, arguments) for rank, pool in enumerate(pools)]
        for call in as_completed(calls):
            call.result()
        return [call.result() for call in calls]

"""Start a cluster's workers on Dask, and talk to each without ever waiting for it."""

import contextlib
import logging
import time
import warnings
from contextlib import ExitStack
from typing import Any

from workbench.cluster.worker import Job, News, Worker
from workbench.errors import WorkbenchError, first_line

POLL_SECONDS = 0.1  # between two calls that only ask for news. Each call takes some CPU time from the engine.
USUAL_CALL_SECONDS = 0.02  # at most
CONNECT_SECONDS = 15
# Dask's defaults take CPU time from the engines: its profiler, its frequent ticks, and a malloc that frees eagerly.
# Its variables for the workers, such as OMP_NUM_THREADS=1, would also stay in this process's environment.
LOCAL_SETTINGS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "5s",
    "distributed.nanny.pre-spawn-environ": {},
}


class Link:
    """The client's end of one worker. At most one call is under way, so the worker gets its jobs in order."""

    def __init__(self, future: Any, address: str, timeout: float) -> None:
        with future.client.as_current():  # an actor binds itself to the current client when it is first used
            self.actor = future.result()
            self._exchange = self.actor.exchange
        self.address = address
        self.is_alive = True
        self.jobs: list[Job] = []  # that have yet to be sent
        self.cancelled: list[int] = []
        self._future = future
        self._timeout = timeout
        self._call: Any = None
        self._called_at = 0.0

    def news(self) -> list[News]:
        """Return what has come, with seconds on this process's clock. A worker that fails or stays silent is dead."""
        now = time.perf_counter()
        found: list[News] = []
        try:
            if self._call and self._call.done():
                # The worker answered halfway through the call, unless we have been slow to look for its answer.
                answered = self._called_at + min(now - self._called_at, USUAL_CALL_SECONDS) / 2
                found = [news._replace(second=answered - news.second) for news in self._call.result()]
                self._call = None
            if not self._call and (self.jobs or self.cancelled or now - self._called_at > POLL_SECONDS):
                self._call = self._exchange(self.jobs, self.cancelled)
                self._called_at = now
                self.jobs = []
                self.cancelled = []
        except Exception as error:  # Dask reports a dead worker in several ways
            self.give_up(first_line(error))
        if self._future.status != "finished":
            self.give_up("Dask has lost it")
        elif self._call and now - self._called_at > self._timeout:
            self.give_up(f"it has not answered for {self._timeout:g} s")
        return found

    def give_up(self, cause: str) -> None:
        if self.is_alive:
            self.is_alive = False
            warnings.warn(
                f"The worker at {self.address} counts as dead, and gets no more requests: {cause}", stacklevel=1
            )

    def stop(self) -> None:
        if self.is_alive:
            with contextlib.suppress(Exception):
                self.actor.stop().result(self._timeout)


def connect(address: str | None, **options: Any) -> Any:
    """Return a Dask client of the scheduler at `address`. It does not become Dask's default client."""
    import distributed  # slow to import

    try:
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False, **options)
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"Cannot reach a Dask scheduler at {address}: {error}. Check the address.") from error


def _client(stack: ExitStack, address: str | None, count: int) -> Any:
    import dask
    import distributed  # slow to import

    is_local = address is None
    if is_local:
        stack.enter_context(dask.config.set(LOCAL_SETTINGS))
        local = distributed.LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
        address = stack.enter_context(local).scheduler_address
    return stack.enter_context(connect(address, direct_to_workers=is_local))


def start_workers(stack: ExitStack, address: str | None, count: int, timeout: float, *arguments: Any) -> list[Link]:
    """Put a `Worker(*arguments)` on each of `count` Dask workers. They end with `stack`."""
    client = _client(stack, address, count)
    if len(addresses := sorted(client.nthreads())[:count]) < count:
        raise WorkbenchError(
            f"This needs {count} Dask workers, and the scheduler at {address} has {len(addresses)}. "
            f"Start more with: dask worker {address} --nthreads 1"
        )
    futures = [client.submit(Worker, *arguments, actor=True, workers=[own], pure=False) for own in addresses]
    links = []
    for future, own in zip(futures, addresses, strict=True):
        while not future.done() and own in client.nthreads():  # Dask would wait for ever for a worker that has died
            time.sleep(POLL_SECONDS)
        if future.status != "finished":
            cause = (
                first_line(future.exception()) if future.status == "error" else "It has died, perhaps out of memory."
            )
            raise WorkbenchError(f"The worker at {own} cannot start its engine: {cause}")
        links.append(link := Link(future, own, timeout))
        stack.callback(link.stop)
    return links

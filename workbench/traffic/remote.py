"""Serve a workload on a server behind a URL. Each request is sent at its second, whatever has become of the others."""

import asyncio
import gc
import itertools
import threading
import time
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from workbench.addresses import KEY_VARIABLE
from workbench.errors import WorkbenchError, instance_of, real_number
from workbench.files import announce
from workbench.traffic.driver import HttpDetails, Report, Served, check_workload
from workbench.traffic.endpoint import Client, Failure, Stream, checked_url
from workbench.traffic.workloads import Call, Workload

T = TypeVar("T")

DEFAULT_TIMEOUT = 120.0
# Every server takes text, but not every server takes token ids. Each of these is one token in the usual vocabularies.
WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work government number night point home water room mother area
money story fact month lot right study book eye job word business issue side kind head house service friend father power
hour game line end member law car city community name president team minute idea body information back parent face
level office door health person art war history party result change morning reason research girl moment air teacher
force education foot boy age policy music market sense nation plan college interest death experience effect class
control care field development role effort rate heart show leader light voice wife police mind price report decision son
view town road arm difference value building action model season society tax director position player record paper
space ground form event official matter center couple site project activity star table need court oil situation cost
industry figure street image phone data picture practice piece land product doctor wall patient worker news test movie
north love support technology step baby computer type attention film tree source organization hair window""".split()  # noqa: SIM905
COMPLETIONS = "/completions"
CHAT = "/chat/completions"
PROBE_WORDS = (4, 36)


def _in_own_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine in another thread, because Jupyter's thread has an event loop already. Ctrl-C cancels it."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="workbench-client", daemon=True)
    thread.start()
    future: Future[T] = asyncio.run_coroutine_threadsafe(work, loop)

    async def finish() -> None:
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    try:
        while True:  # on Windows, Ctrl-C cannot end a wait that has no timeout
            with suppress(TimeoutError):
                future.exception(1)
                return future.result()
    finally:
        future.cancel()
        asyncio.run_coroutine_threadsafe(finish(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _text(words: Iterable[str]) -> str:
    """A space goes before the first word too, because without one a word is often two tokens."""
    return "".join(f" {word}" for word in words)


def _served(call: Call, sent: float, stream: Stream) -> Served:
    """A chunk is not a token. The first token is the first chunk with text, and the usage says how many followed."""
    prompt_tokens, cached_tokens, count = stream.usage or (0, 0, 0)
    chunks = list(itertools.dropwhile(lambda chunk: not chunk[1], stream.chunks)) or stream.chunks
    if 1 < len(chunks) != count and not chunks[-1][1]:  # it only gave the finish reason
        chunks.pop()
    seconds = np.array([second for second, _ in chunks])
    token_times = np.interp(np.linspace(0, len(seconds) - 1, max(1, count)), range(len(seconds)), seconds)
    return Served(
        call.second,
        token_times,
        over_http=HttpDetails(
            sent - call.second, seconds, prompt_tokens, cached_tokens, call.prompt_tokens, count - call.answer_tokens
        ),
    )


@dataclass(frozen=True)
class Remote:
    """A server, and what `connect` has found out about it."""

    url: str
    model: str
    timeout: float
    route: str = COMPLETIONS
    takes_extras: bool = True  # whether it accepts fields that OpenAI's own server refuses, such as ignore_eos
    tokens_per_word: float = 1.0
    added_tokens: float = 0.0  # that it puts around a prompt: BOS, or a chat template

    def serve(self, workload: Workload) -> Report:
        check_workload(workload)
        client = Client(self.url, self.timeout)
        gc.freeze()  # or a full garbage collection would go through all older objects, and count as the server's delay
        try:
            requests = _in_own_loop(self._play(client, workload))
        finally:
            gc.unfreeze()
        conditions = {"server": self.url, "model": self.model, "route": self.route}
        conditions["client"] = "same machine" if client.is_local else "another address"
        return Report(requests, workload.rate, "measured", conditions)

    def prompts(self, workload: Workload) -> Iterator[str]:
        """The words are shuffled anew each time, so that no test finds an earlier one's prompts in a cache."""
        words = np.random.default_rng().permutation(WORDS).tolist()
        in_words = workload.scaled(length=1 / self.tokens_per_word).prompts(len(words))
        for call, ids in zip(workload.calls, in_words, strict=True):
            count = max(1, round((call.prompt_tokens - self.added_tokens) / self.tokens_per_word))
            yield _text(words[number] for number in ids[:count])

    def _body(self, prompt: str, call: Call) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "temperature": 0, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if self.route == CHAT:
            body |= {"messages": [{"role": "user", "content": prompt}], "max_completion_tokens": call.answer_tokens}
        else:
            body |= {"prompt": prompt, "max_tokens": call.answer_tokens}
        if self.takes_extras:  # some servers know only the older name of the limit
            body |= {"ignore_eos": True, "max_tokens": call.answer_tokens}
        return body | {"priority": call.priority} if call.priority else body

    async def _play(self, client: Client, workload: Workload) -> list[Served]:
        def clock() -> float:
            return time.perf_counter() - start

        async def send(call: Call, prompt: str) -> Served:
            sent = clock()
            try:
                return _served(
                    call, sent, await client.stream(self.route, self._body(prompt, call), call.answer_tokens, clock)
                )
            except Failure as failure:
                details = HttpDetails(sent - call.second, error=str(failure), failed_at=clock())
                return Served(call.second, np.empty(0), over_http=details)

        prompts = self.prompts(workload)
        first = next(prompts)  # this takes longest, so it is made before the clock starts
        tasks = []
        async with client, asyncio.TaskGroup() as group:
            start = time.perf_counter() - workload.calls[0].second
            for call, prompt in zip(workload.calls, itertools.chain([first], prompts), strict=True):
                await asyncio.sleep(call.second - clock())
                tasks.append(group.create_task(send(call, prompt)))
        return [task.result() for task in tasks]

    async def probed(self, client: Client) -> "Remote":
        """Send two short prompts. They load the model, and show how many tokens the server makes of our words."""
        counts = []
        for length in PROBE_WORDS:
            body = self._body(_text(np.random.default_rng().choice(WORDS, length)), Call(0, length, 2))
            stream = await client.stream(self.route, body, 2, time.perf_counter)
            counts.append(stream.usage[0] if stream.usage else 0)
        per_word = max(1, (counts[1] - counts[0]) / (PROBE_WORDS[1] - PROBE_WORDS[0]))
        return replace(self, tokens_per_word=per_word, added_tokens=max(0, counts[0] - PROBE_WORDS[0] * per_word))


async def _connect(url: str, model: str | None, timeout: float) -> Remote:
    async with Client(url, timeout) as client:
        if not model:
            if len(names := await client.models()) != 1:
                listed = ", ".join(map(repr, names[:10])) or "none"
                raise WorkbenchError(f"The server at {url} has these models: {listed}. Name one with -m or model=.")
            model = names[0]
        refusals: list[Failure] = []
        for route, takes_extras in itertools.product((COMPLETIONS, CHAT), (True, False)):
            try:
                remote = await Remote(url, model, timeout, route, takes_extras).probed(client)
            except Failure as failure:
                if failure.status not in (400, 404, 405, 422):
                    raise
                refusals.append(failure)
            else:
                if not takes_extras:
                    announce("warning: The server refuses ignore_eos, so its answers may end early.")
                return remote
        raise refusals[0]


def connect(url: str, model: str | None = None, timeout: float | None = None) -> Remote:
    """Warm a server up, and find a form of request that it takes: completions if it has them, and otherwise chat."""
    url = checked_url(url)
    seconds = DEFAULT_TIMEOUT if timeout is None else real_number("timeout", timeout, 0.01)
    if model is not None:
        instance_of("model", model, str, "the name that the server gives its model")
    try:
        return _in_own_loop(_connect(url, model, seconds))
    except Failure as failure:
        remedy = "Check that the server is running, and that the URL is the base of its OpenAI routes."
        if failure.status in (401, 403):
            remedy = f"Put its API key in the environment variable {KEY_VARIABLE}."
        raise WorkbenchError(f"The server at {url} failed a first request: {failure}. {remedy}") from None

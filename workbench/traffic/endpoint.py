"""A client of any server that speaks the OpenAI protocol. It sends one streamed request, and times its chunks."""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from workbench.addresses import KEY_VARIABLE, api_key, is_loopback
from workbench.errors import WorkbenchError, first_line

TEXT_KEYS = ("text", "content", "reasoning", "reasoning_content", "tool_calls")  # the first of any of them ends TTFT
KEY_PART = 6  # a word of a message is hidden if it has so many characters in a row in common with the API key
SPARE_CHUNKS = 16  # a stream may have twice as many chunks as tokens were asked for, and this many more
MOST_LINE_BYTES = 1 << 17
TIMEOUT_PRECISION = 0.01  # a timer is renewed only when this share of it has passed, because renewing takes CPU time


class Failure(Exception):
    """Why one request failed. `status` is its HTTP status, if that was the cause."""

    def __init__(self, cause: str, status: int = 0) -> None:
        # Some servers repeat a wrong key in their message, which may have been escaped or cut short since.
        if key := api_key():
            parts = {key[start : start + KEY_PART] for start in range(max(1, len(key) - KEY_PART + 1))}
            cause = re.sub(
                r"\S+", lambda word: "…" if any(part in word[0] for part in parts) else word[0], cause[:1000]
            )
        super().__init__("".join(char if char.isprintable() else " " for char in cause)[:200].strip().rstrip("."))
        self.status = status


@dataclass
class Stream:
    """What has come back for one request."""

    chunks: list[tuple[float, bool]] = field(default_factory=list)  # for each with a choice: (second, has text)
    usage: tuple[int, int, int] | None = None  # the prompt's tokens, those of them that were cached, the answer's
    has_ended: bool = False  # whether the server has said that the answer is whole
    is_done: bool = False  # whether there is nothing more to read
    unfinished_line: bytes = b""

    def read(self, received: bytes, second: float) -> None:
        """Take the bytes that came at this second. No bytes mean that the body has ended."""
        self.is_done = not received
        *lines, self.unfinished_line = (self.unfinished_line + (received or b"\n")).split(b"\n")
        if len(self.unfinished_line) > MOST_LINE_BYTES:
            raise Failure(f"a line of the stream has more than {MOST_LINE_BYTES:,} bytes")
        for line in filter(None, lines):
            name, _, data = line.decode().strip().partition(":")
            if data.strip() == "[DONE]":
                self.has_ended = self.is_done = True
                return
            if name in ("data", "error") and data:
                self.add(json.loads(data) if name == "data" else {"error": json.loads(data)}, second)

    def add(self, event: Any, second: float) -> None:
        if error := event.get("error"):
            raise Failure(f"the stream reported an error: {_message(error)}")
        if usage := event.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            self.usage = (int(usage["prompt_tokens"]), int(cached), int(usage["completion_tokens"]))
        for choice in event.get("choices") or ():
            content = choice.get("delta") or choice
            self.chunks.append((second, any(map(content.get, TEXT_KEYS))))
            self.has_ended |= bool(choice.get("finish_reason"))


def _message(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return str(error)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = (await response.content.read(4096)).decode(errors="replace")
        try:
            text = _message(json.loads(text))
        except ValueError:
            text = response.reason or ""
        raise Failure(f"HTTP {response.status}: {text}", response.status)


def checked_url(typed: str) -> str:
    """Return the base of a server's routes. A URL goes into results, so one that may hold a secret is refused."""
    try:
        parts = urlsplit(typed.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query or parts.fragment:
        raise WorkbenchError(
            "A server's URL looks like http://127.0.0.1:8000/v1, with no user name, password or query. "
            f"Put an API key in the environment variable {KEY_VARIABLE}."
        )
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


class Client:
    """Use it with `async with`. It follows no redirect and retries nothing, so the key goes only to this server."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout

    async def __aenter__(self) -> "Client":
        key = api_key()
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # An idle connection occupies one of llama-server's few threads. Only TLS makes keeping one worthwhile.
            connector=aiohttp.TCPConnector(limit=0, force_close=self._url.startswith("http:")),
            timeout=aiohttp.ClientTimeout(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @property
    def is_local(self) -> bool:
        return is_loopback(urlsplit(self._url).hostname or "")

    async def models(self) -> list[str]:
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.get(f"{self._url}/models", allow_redirects=False) as response,
            ):
                await _check_status(response)
                return [str(model["id"]) for model in (await response.json(content_type=None))["data"]]
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            raise self._failure(error) from None

    async def stream(self, route: str, body: dict[str, Any], tokens: int, clock: Callable[[], float]) -> Stream:
        """Send a request for `tokens` tokens. The timeout starts anew with each chunk, but not with a comment line."""
        stream = Stream()
        try:
            async with (
                asyncio.timeout(self._timeout) as timeout,
                self._session.post(self._url + route, json=body, allow_redirects=False) as response,
            ):
                await _check_status(response)
                renewed = clock()
                while not stream.is_done:
                    count = len(stream.chunks)
                    stream.read(await response.content.readany(), now := clock())
                    if len(stream.chunks) > 2 * tokens + SPARE_CHUNKS:
                        raise Failure("the answer ran far past max_tokens, so the client cut it off")
                    if len(stream.chunks) > count and now - renewed > TIMEOUT_PRECISION * self._timeout:
                        timeout.reschedule(asyncio.get_running_loop().time() + self._timeout)
                        renewed = now
        except Failure:
            raise
        except Exception as error:  # a stranger's server can send anything, and only this request may fail
            raise self._failure(error) from None
        if not stream.has_ended or not stream.chunks:
            raise Failure("the stream ended before the answer did")
        if not stream.usage or not 0 <= stream.usage[2] <= 1 << 24:
            raise Failure("the stream had no usage, without which its tokens cannot be counted")
        return stream

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, TimeoutError):
            return Failure(f"the server sent nothing for {self._timeout:g} s")
        if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
            return Failure("the connection was cut")
        if isinstance(error, aiohttp.ClientError | OSError):
            return Failure(first_line(error))
        return Failure(f"the reply is not in OpenAI's format ({first_line(error)})")

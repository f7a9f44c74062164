"""The life of one request for text: take a place in the queue, tokenise, submit, reply, and always clean up."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from workbench.engine.engine import Engine
from workbench.server.bodies import Chat, Generating
from workbench.server.engine_thread import EngineThread, Job, Update
from workbench.server.refusal import MOST_CHOICES, MOST_OPEN_CHOICES, Refusal
from workbench.server.replies import ChatReply, CompletionReply, Reply

STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass
class Service:
    """What all requests of one server share."""

    engine: Engine
    thread: EngineThread
    model_name: str
    open_choices: int = 0  # only the event loop changes this


async def _updates(job: Job, choices: int) -> AsyncIterator[Update]:
    while choices:
        if isinstance(message := await job.outbox.get(), Refusal):
            raise message
        choices -= message.finish_reason is not None
        yield message
    job.is_complete = True


async def _end_when_client_leaves(job: Job, receive: Receive) -> None:
    """A failed send would show this too late, because a request sends nothing while it waits or is in prefill."""
    while (await receive())["type"] != "http.disconnect":
        pass
    job.outbox.put_nowait(Refusal("The client has left.", 499))


def _event(content: Any) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


class Answer(Response):
    """A response that does its work while it is being sent, so that one `finally` covers a stream's whole life."""

    def __init__(self, service: Service, request: Generating) -> None:
        super().__init__()
        self._service = service
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        request = self._request
        if request.choices > MOST_CHOICES:
            raise Refusal(f"The number of prompts times n may be at most {MOST_CHOICES}. Split the request.", param="n")
        if service.open_choices + request.choices > MOST_OPEN_CHOICES:
            raise Refusal(f"The queue is full: it holds {MOST_OPEN_CHOICES:,} answers. Try again later.", 429)
        service.open_choices += request.choices
        job = Job()
        watching = asyncio.create_task(_end_when_client_leaves(job, receive))
        try:
            submissions = await asyncio.to_thread(request.submissions, service.engine)
            await service.thread.submit(job, submissions)
            kind = ChatReply if isinstance(request, Chat) else CompletionReply
            prompts = [arguments["prompt"] for arguments in submissions]
            reply = kind(request, prompts, service.model_name, service.engine.model.tokenizer)
            if request.stream:
                await self._stream(reply, job, send)
            else:
                updates = [update async for update in _updates(job, request.choices)]
                await JSONResponse(reply.whole(updates))(scope, receive, send)
        finally:
            watching.cancel()
            if not job.is_complete:
                service.thread.cancel(job)
            service.open_choices -= request.choices

    async def _stream(self, reply: Reply, job: Job, send: Send) -> None:
        """Send server-sent events. Once the status is sent, an error can only be reported as one more event."""
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for update in _updates(job, self._request.choices):
                await send({"type": "http.response.body", "body": _event(reply.chunk(update)), "more_body": True})
            ending = _event(reply.usage_chunk()) if self._request.stream_options.include_usage else b""
        except Refusal as refusal:
            ending = _event(refusal.body())
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

"""The routes."""

import asyncio
import time
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from workbench.errors import WorkbenchError
from workbench.server.answering import Answer, Service
from workbench.server.bodies import Chat, Completion, Detokenize, Tokenize
from workbench.server.refusal import MOST_BODY_BYTES, Refusal

B = TypeVar("B", Chat, Completion, Detokenize, Tokenize)


def _short_name(model: str) -> str:
    """A client may name the model by its Hugging Face id or by its file."""
    return model.rpartition("/")[2].removesuffix(".gguf").lower()


async def _content(http: Request) -> bytes:
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal("The body must be JSON. Send the header 'Content-Type: application/json'.", 415)
    too_large = Refusal(f"The body may have at most {MOST_BODY_BYTES:,} bytes. Split the request.", 413)
    if int(http.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    content = bytearray()
    async for piece in http.stream():
        content += piece
        if len(content) > MOST_BODY_BYTES:
            raise too_large
    return bytes(content)


async def _refused(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(
            f"{error.detail}. This server has POST /v1/completions and /v1/chat/completions.", error.status_code
        )
    return (error if isinstance(error, Refusal) else Refusal(str(error))).response()


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # FastAPI's own pages would load scripts from other hosts
    for kind in (WorkbenchError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refused)
    engine = service.engine
    tokenizer = engine.model.tokenizer
    name = service.model_name
    started = int(time.time())

    async def read(http: Request, kind: type[B]) -> B:
        body = kind.parse(await _content(http))
        if body.model and _short_name(body.model) not in map(
            _short_name, (name, engine.model.name, engine.model.path.name)
        ):
            raise Refusal(f"This server has only the model {name!r}, not {body.model!r:.100}.", 404, "model")
        return body

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return Answer(service, await read(http, Completion))

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return Answer(service, await read(http, Chat))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        about = {"id": name, "root": name, "object": "model", "created": started, "owned_by": "workbench"}
        return {"object": "list", "data": [about | {"max_model_len": engine.max_model_len}]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await service.thread.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/tokenize")
    async def tokenize(http: Request) -> dict[str, Any]:
        body = await read(http, Tokenize)
        add_bos = None if body.add_special_tokens else False
        tokens = await asyncio.to_thread(tokenizer.encode, body.prompt, add_bos, body.parse_special)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.max_model_len}

    @app.post("/detokenize")
    async def detokenize(http: Request) -> dict[str, str]:
        body = await read(http, Detokenize)
        return {"prompt": await asyncio.to_thread(tokenizer.decode, body.tokens, True)}

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        tokens = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        spelled = {key: None if token is None else tokenizer.decode([token], True) for key, token in tokens.items()}
        return spelled | {"chat_template": tokenizer.chat_template}

    return app

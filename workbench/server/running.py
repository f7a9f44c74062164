"""`lab.serving`: start the server in the background, and stop it again."""

import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from workbench.addresses import KEY_VARIABLE, api_key, is_loopback
from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, instance_of, whole_number
from workbench.serving.policies import Policy
from workbench.serving.scheduler import DEFAULT_BUDGET
from workbench.serving.waiting import Admission

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 2  # for the last replies to be sent, when the server stops
_being_served: set[Engine] = set()


def listening(host: str, port: int) -> socket.socket:
    """Open the server's socket. Other machines may reach it only if there is an API key."""
    if not is_loopback(instance_of("host", host, str, "an address")) and not api_key():
        raise WorkbenchError(
            f"On {host or 'all addresses'}, other machines could use the server, so it needs an API key. "
            f"Set the environment variable {KEY_VARIABLE} to a long random text, or leave the host at {LOOPBACK}."
        )
    address = (host, whole_number("port", port, 0, 65535))
    try:
        return socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048)
    except OSError as error:
        raise WorkbenchError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another.") from error


@contextmanager
def serving_on(listener: socket.socket, engine: Engine, model_name: str, options: dict[str, Any]) -> Iterator[str]:
    """Serve on an open socket, with these options of the scheduler. Yields the URL."""
    import uvicorn  # with FastAPI, it takes half a second that other notebooks need not wait

    from workbench.server.access import AccessControl
    from workbench.server.answering import Service
    from workbench.server.app import make_app
    from workbench.server.engine_thread import EngineThread
    from workbench.server.metrics import Metrics

    if engine in _being_served:
        raise WorkbenchError("A server is running on this engine already. Stop it, or make another engine.")
    # Without this, a chunk can wait 40 ms for the acknowledgement of the one before it. Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with ExitStack() as stack:
        _being_served.add(engine)
        stack.callback(_being_served.remove, engine)
        key = api_key()
        engine_thread = EngineThread(engine, Metrics(model_name), options)
        app = AccessControl(make_app(Service(engine, engine_thread, model_name)), key)
        settings: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        # uvicorn would prefer httptools where it is installed. That parser sets no limit on headers, and it drops the
        # body of a request that offers an upgrade to HTTP/2, as Java's client does.
        settings["http"] = "h11"
        server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=GRACE_SECONDS, **settings))
        http_thread = threading.Thread(target=server.run, args=([listener],), name="workbench-http", daemon=True)
        host, port = listener.getsockname()[:2]
        http_thread.start()
        # These run in the opposite order. The engine ends first, so that open streams get an error and can close.
        stack.callback(http_thread.join)
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(engine_thread.stop)
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


@contextmanager
def serving(
    engine: Engine,
    policy: str | Policy = "chunked",
    budget: int = DEFAULT_BUDGET,
    *,
    share_prefixes: bool = True,
    preempt: bool = True,
    admission: Admission | None = None,
    host: str = LOOPBACK,
    port: int = 0,
) -> Iterator[str]:
    """Empty the engine, and serve it over the OpenAI protocol while the `with` block lasts. Yields a URL ending in /v1.

    The options are those of `wb.Scheduler`, with vLLM's defaults. Port 0 takes any free port.
    """
    instance_of("The engine", engine, Engine, "a wb.Engine")
    options = {"policy": policy, "budget": budget, "admission": admission}
    options |= {"share_prefixes": share_prefixes, "preempt": preempt}
    with listening(host, port) as listener, serving_on(listener, engine, engine.model.name, options) as url:
        yield url

"""`serve`: the OpenAI protocol over HTTP."""

import gc
import os
import time
from argparse import BooleanOptionalAction, Namespace

from workbench.backends.factory import BACKENDS
from workbench.cli.options import MODEL_HELP, AddCommand, add_kv_type, add_type
from workbench.engine.engine import Engine
from workbench.errors import whole_number
from workbench.files import announce
from workbench.server.running import LOOPBACK, listening, serving_on
from workbench.serving.policies import POLICIES
from workbench.serving.scheduler import DEFAULT_BUDGET
from workbench.sources.loader import DEFAULT_MODEL, is_hub_id, load

DEFAULT_MAX_MODEL_LEN = 8192
# How long an idle worker of GNU OpenMP spins before it sleeps: about 0.5 ms, a tenth of the default. That covers the
# gaps within a step. Between two steps the worker falls asleep, so the thread that sends chunks finds a free core.
OPENMP_SPINS = 30_000


def _engine(arguments: Namespace) -> Engine:
    model = load(arguments.model, arguments.type)
    longest = arguments.max_model_len
    cells = arguments.context
    if longest is None:
        longest = min(model.config.context, DEFAULT_MAX_MODEL_LEN if cells is None else whole_number("-c", cells, 1))
    settings = {name: getattr(arguments, name) for name in ("threads", "device", "kv_type")}
    return Engine(model, arguments.backend, 2 * longest if cells is None else cells, max_model_len=longest, **settings)


def serve(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("policy", "share_prefixes", "preempt")}
    options["budget"] = whole_number("--budget", arguments.budget, 1)
    os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPINS))
    with listening(arguments.host, arguments.port) as listener:  # a busy port shows before the model loads
        engine = _engine(arguments)
        source = arguments.model or DEFAULT_MODEL
        name = arguments.served_model_name or (source if is_hub_id(source) else engine.model.name)
        with serving_on(listener, engine, name, options) as url:
            gc.freeze()  # or a full garbage collection would go through Numba's objects, and stall every stream
            announce(f"Serving {name}, with up to {engine.max_model_len:,} tokens a request. Ctrl-C stops the server.")
            print(url, flush=True)
            while True:
                time.sleep(3600)


def add_commands(command: AddCommand) -> None:
    parser = command("serve", "Serve a model over the OpenAI protocol. An API key comes from WORKBENCH_API_KEY.")
    add = parser.add_argument
    add("-m", "--model", help=MODEL_HELP)
    add_type(parser, None)
    add("--host", default=LOOPBACK, help=f"default: {LOOPBACK}; an address that others can reach needs an API key")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes any free port")
    add("--served-model-name", metavar="NAME", help="what clients call the model")
    add("--max-model-len", type=int, metavar="N", help=f"a request's most tokens (default: {DEFAULT_MAX_MODEL_LEN})")
    add("-c", "--context", type=int, metavar="CELLS", help="the KV cache's size (default: twice --max-model-len)")
    add_kv_type(parser)
    add("--backend", choices=BACKENDS, default="numba")
    add("--device", default="auto", metavar="D", help="for torch: auto, cpu, cuda or cuda:N (default: auto)")
    add("-t", "--threads", type=int, help="default: one per core")
    add("--policy", choices=POLICIES, default="chunked")
    add("--budget", type=int, default=DEFAULT_BUDGET, metavar="N", help="most rows in a step (default: 64)")
    add("--share-prefixes", action=BooleanOptionalAction, default=True, help="default: on")
    add("--preempt", action=BooleanOptionalAction, default=True, help="default: on")
    parser.set_defaults(run=serve)

"""`perplexity`: how well a model predicts a text, and how far it lies from another."""

from argparse import Namespace

from workbench.backends.factory import BACKENDS
from workbench.cli.options import MODEL_HELP, AddCommand, add_kv_type, add_type
from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, whole_number
from workbench.files import announce
from workbench.measure.prompts import prompt_text
from workbench.measure.quality import divergence, perplexity
from workbench.model.model import Model
from workbench.sources.loader import load

DEFAULT_CHUNK = 512


def run(arguments: Namespace) -> None:
    size = whole_number("-c", arguments.context, 4)
    text = prompt_text(arguments.file)
    model = load(arguments.model, arguments.type)
    base = load(arguments.against) if arguments.against else None
    ids = model.tokenizer.encode(text)
    if base and (base.config.vocab_size, base.tokenizer.encode(text)) != (model.config.vocab_size, ids):
        raise WorkbenchError(
            f"{model.name} and {base.name} have different vocabularies. Compare two forms of one model."
        )
    if arguments.chunks is not None:
        ids = ids[: size * whole_number("--chunks", arguments.chunks, 1)]
    chunk = size if len(ids) >= size else None
    if chunk:
        announce(
            f"Scoring the second halves of {len(ids) // size:,} chunks of {size:,} tokens, as llama-perplexity does."
        )
    else:
        announce(f"The text has {len(ids):,} tokens, less than one chunk of {size:,}. Scoring all but the first.")

    def engine(own: Model, kv_type: str | None = None) -> Engine:
        settings = {"threads": arguments.threads, "device": arguments.device, "kv_type": kv_type}
        return Engine(own, arguments.backend, min(size, len(ids)), **settings)

    if base is None:
        print(f"perplexity: {perplexity(engine(model, arguments.kv_type), ids, chunk=chunk):.4f}")
        return
    found = divergence(engine(model, arguments.kv_type), engine(base), ids, chunk=chunk)
    print(f"perplexity: {found.perplexity:.4f}")
    print(f"perplexity of {arguments.against}: {found.base_perplexity:.4f}")
    print(f"KL divergence: {found.kl:.6f} nats")
    print(f"same best token: {found.same_best:.1%}")


def add_commands(command: AddCommand) -> None:
    parser = command("perplexity", "Score how well a model predicts a text.")
    add = parser.add_argument
    add("-m", "--model", help=MODEL_HELP)
    add_type(parser, None)
    add_kv_type(parser)
    add("-f", "--file", required=True, metavar="FILE", help="the text; - is standard input")
    add("--against", metavar="MODEL", help="add the KL divergence from this model's predictions")
    add(
        "-c",
        "--context",
        type=int,
        default=DEFAULT_CHUNK,
        metavar="N",
        help=f"tokens a chunk (default: {DEFAULT_CHUNK})",
    )
    add("--chunks", type=int, metavar="N", help="stop after so many (default: all)")
    add("--backend", choices=BACKENDS, default="numba")
    add("--device", default="auto", metavar="D", help="for torch: auto, cpu, cuda or cuda:N (default: auto)")
    add("-t", "--threads", type=int, help="default: one per core")
    parser.set_defaults(run=run)

"""`generate`: text on stdout, timings on stderr."""

import json
import sys
import warnings
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from workbench.backends.factory import BACKENDS
from workbench.cli.conversation import Conversation
from workbench.cli.options import MODEL_HELP, AddCommand, add_kv_type, add_type
from workbench.engine.engine import Engine
from workbench.engine.generate import Generation
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES
from workbench.engine.sampling_params import DRAFTS, SamplingParams
from workbench.errors import WorkbenchError
from workbench.files import announce, read_prompt
from workbench.model.model import Model
from workbench.sources.loader import load

END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"


def _timed(generation: Generation, arrivals: list[float]) -> Iterator[int]:
    clock = generation.engine.clock
    start = clock()
    for token in generation:
        arrivals.append(clock() - start)
        yield token


def _timings(prompt_tokens: int, arrivals: list[float]) -> str:
    if not arrivals:
        return "No token was generated."
    lines = [f"prefill: {prompt_tokens} tokens in {1000 * arrivals[0]:.0f} ms, {prompt_tokens / arrivals[0]:.1f} tok/s"]
    if steps := len(arrivals) - 1:
        seconds = arrivals[-1] - arrivals[0]
        lines.append(f"decode: {steps} tokens in {1000 * seconds:.0f} ms, {steps / seconds:.1f} tok/s")
    return "\n".join(lines)


def _prompts(arguments: Namespace, chat: bool) -> Iterable[str]:
    if arguments.prompt:
        if len(arguments.prompt) > 1 and not chat:
            raise WorkbenchError("Several -p are the turns of a conversation, so they need --chat.")
        return arguments.prompt
    if arguments.file or not sys.stdin.isatty():
        return [read_prompt(arguments.file or "-")]
    if not chat:
        raise WorkbenchError("Give a prompt with -p TEXT, with -f FILE or on standard input; or talk with --chat.")
    return _typed_turns()


def _plain(model: Model, prompt: str, special: bool) -> str | list[int]:
    if special:
        return model.tokenizer.encode(prompt, special=True)
    if spelled := model.tokenizer.spelled_control_token(prompt):
        warnings.warn(
            f"{spelled} in the prompt stays plain text. To make it a control token, add --special.", stacklevel=1
        )
    return prompt


def _draft(arguments: Namespace) -> str | Model | None:
    if arguments.draft is None and arguments.guesses is not None:
        raise WorkbenchError("--guesses needs a draft to make them. Add --draft lookup, or --draft MODEL.")
    if arguments.draft in (None, *DRAFTS):
        return arguments.draft
    try:
        return load(arguments.draft, arguments.type)
    except WorkbenchError as error:
        raise WorkbenchError(f"--draft takes lookup or a model. {error}") from error


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(options := json.loads(text), dict):
            return options
    except ValueError:
        pass
    raise ArgumentTypeError(
        f'{text!r} is no JSON object, such as {{"enable_thinking": false}}; mind the shell\'s quotes'
    )


def _typed_turns() -> Iterator[str]:
    announce(f"Type a message and Enter. {END_OF_INPUT} ends the chat.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.removesuffix("\n")


def _answer(generation: Generation, chat: bool) -> str:
    """Print the text as it comes, and then the timings."""
    arrivals: list[float] = []
    answer = ""
    for text in generation.engine.model.tokenizer.stream(_timed(generation, arrivals)):
        text = text.lstrip(" ") if chat and not answer else text  # SentencePiece starts a turn with a space
        print(text, end="", flush=True)
        answer += text
    print(flush=True)
    announce(_timings(len(generation.prompt) - generation.reused, arrivals))
    return answer


def generate(arguments: Namespace) -> None:
    params = SamplingParams(
        arguments.max_tokens,
        arguments.temp,
        arguments.top_k,
        arguments.top_p,
        arguments.seed,
        _draft(arguments),
        arguments.guesses,
    )
    chat = arguments.chat or arguments.system is not None or arguments.chat_template_kwargs is not None
    if chat and arguments.special:
        raise WorkbenchError("--special is for a prompt that you format by hand. In a chat, the template does that.")
    prompts = _prompts(arguments, chat)
    model = load(arguments.model, arguments.type)
    settings = {"threads": arguments.threads, "device": arguments.device, "cuda_graphs": arguments.cuda_graphs}
    engine = Engine(model, arguments.backend, arguments.context, kv_type=arguments.kv_type, **settings)
    engine.decode(0)  # loads the kernels outside the clock
    engine.reset()
    conversation = Conversation(model.tokenizer, arguments.system, arguments.chat_template_kwargs or {})
    for turn, prompt in enumerate(prompts):
        if chat:
            ids: str | list[int] = conversation.ask(prompt, engine.context, arguments.keep)
        else:
            ids = _plain(model, prompt, arguments.special)
        generation = Generation(
            engine,
            ids,
            params if params.seed is None else replace(params, seed=params.seed + turn),  # or turns would draw alike
            mode=arguments.prefill,
            batch_size=arguments.batch_size,
            reuse=True,
            keep=arguments.keep,
        )
        answer = _answer(generation, chat)
        if chat:
            conversation.answered(answer)


def add_commands(command: AddCommand) -> None:
    parser = command("generate", "Continue a prompt. The text goes to stdout, the timings to stderr.")
    add = parser.add_argument
    add("-m", "--model", help=MODEL_HELP)
    add_type(parser, None)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", action="append", metavar="TEXT", help="with --chat, once for each turn")
    source.add_argument("-f", "--file", metavar="FILE", help="read the prompt from a file (default: standard input)")
    add("--chat", action="store_true", help=f"use the model's chat template; in a terminal, talk until {END_OF_INPUT}")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help='such as {"enable_thinking": false}; implies --chat',
    )
    add("--special", action="store_true", help="read control tokens, such as <|im_start|>, in a plain prompt")
    add("-n", "--max-tokens", type=int, default=128, metavar="N", help="default: 128")
    add("--temp", type=float, default=0.0, metavar="T", help="temperature (default: 0, which is greedy)")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, no limit")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1, no limit")
    add("--seed", type=int, help="default: a new one each time")
    add("--backend", choices=BACKENDS, default="numba")
    add("--device", default="auto", metavar="D", help="for torch: auto, cpu, cuda or cuda:N (default: auto)")
    add("--cuda-graphs", action=BooleanOptionalAction, help="default: on with a GPU")
    add("--prefill", choices=MODES, default="batched")
    add("-b", "--batch-size", type=int, default=DEFAULT_BATCH_SIZE, metavar="B", help=f"default: {DEFAULT_BATCH_SIZE}")
    add("-c", "--context", type=int, metavar="CELLS", help="default: 2048, or the model's own if that is less")
    add_kv_type(parser)
    add("--keep", type=int, metavar="N", help="when the context is full, keep its first N tokens and roll over")
    add("--draft", metavar="lookup|MODEL", help="speculate: guess tokens from earlier text, or with a small model")
    add("--guesses", type=int, metavar="N", help="the most in a step (default: 7 for lookup, 3 for a model)")
    add("-t", "--threads", type=int, help="default: one per core")
    parser.set_defaults(run=generate)

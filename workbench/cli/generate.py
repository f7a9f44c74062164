"""`generate`: continue a prompt or hold a chat. The text goes to stdout, and everything else to stderr."""

import json
import sys
import warnings
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from workbench.backends.factory import BACKENDS
from workbench.cli.answer import grammar_fault, print_answer, was_cut_by_the_cache
from workbench.cli.conversation import Conversation
from workbench.cli.options import MODEL_HELP, AddCommand, add_kv_type, add_type
from workbench.cli.sampling_flags import add_sampling, sampling_params
from workbench.cli.sized_engine import SizedEngine
from workbench.engine.generate import Generation
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES
from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError
from workbench.files import announce, read_prompt
from workbench.sources.loader import load

END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"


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


def _too_long(what: str, sized: SizedEngine, remedy: str = "shorten the prompt") -> WorkbenchError:
    return WorkbenchError(f"The context is too small: {what}. {sized.limit}, or {remedy}.")


def _plain_ids(sized: SizedEngine, prompt: str, special: bool) -> list[int]:
    tokenizer = sized.engine.model.tokenizer
    if len(prompt) > sized.longest_prompt * tokenizer.longest_token:  # so that a huge file is not tokenised in vain
        raise _too_long(f"a prompt of {len(prompt):,} characters can never fit", sized)
    if not special and (spelled := tokenizer.spelled_control_token(prompt)):
        warnings.warn(
            f"{spelled} in the prompt stays plain text. To make it a control token, add --special.", stacklevel=1
        )
    if len(ids := tokenizer.encode(prompt, special=special)) > sized.longest_prompt:
        raise _too_long(f"the prompt has {len(ids):,} tokens", sized)
    return ids


def _chat_ids(sized: SizedEngine, conversation: Conversation, question: str, keep: int | None) -> list[int]:
    ids = conversation.ask(question, min(sized.engine.context, sized.longest_prompt), keep)
    if len(ids) > sized.longest_prompt:
        can_forget = keep is None and conversation.has_earlier_turns
        remedy = "add --keep 0 to forget the oldest turns" if can_forget else "shorten the message"
        raise _too_long(f"the chat has {len(ids):,} tokens", sized, remedy)
    return ids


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


def _answer(
    sized: SizedEngine, ids: list[int], params: SamplingParams, arguments: Namespace, turn: int
) -> tuple[str, str | None]:
    """Print the answer to one prompt. Returns its text, and a message if it does not complete its grammar."""
    sized.make_room(len(ids), params.max_tokens)
    prompt_cache = arguments.prompt_cache if turn == 0 else None  # later turns find their start in the engine
    generation = Generation(
        sized.engine,
        ids,
        params if params.seed is None else replace(params, seed=params.seed + turn),  # or turns would draw alike
        mode=arguments.prefill,
        batch_size=arguments.batch_size,
        reuse=True,
        keep=arguments.keep,
        prompt_cache=prompt_cache,
    )
    if prompt_cache is not None:
        announce(f"prompt cache: {generation.reused:,} of the prompt's {len(ids):,} tokens come from {prompt_cache}")
    text = print_answer(generation, _is_chat(arguments))
    if was_cut_by_the_cache(generation):
        remedy = "add --keep 0 to drop the oldest text and go on" if arguments.keep is None else "lower --keep"
        announce(
            f"warning: The answer is cut after {len(generation.tokens):,} tokens, because the context is full. "
            f"{sized.answer_limit}, or {remedy}."
        )
    return text, grammar_fault(generation)


def _is_chat(arguments: Namespace) -> bool:
    return arguments.chat or arguments.system is not None or arguments.chat_template_kwargs is not None


def generate(arguments: Namespace) -> None:
    params = sampling_params(arguments)
    chat = _is_chat(arguments)
    if chat and arguments.special:
        raise WorkbenchError("--special is for a prompt that you format by hand. In a chat, the template does that.")
    prompts = _prompts(arguments, chat)
    model = load(arguments.model, arguments.type)
    sized = SizedEngine(model, arguments)
    conversation = Conversation(model.tokenizer, arguments.system, arguments.chat_template_kwargs or {})
    for turn, prompt in enumerate(prompts):
        if chat:
            ids = _chat_ids(sized, conversation, prompt, arguments.keep)
        else:
            ids = _plain_ids(sized, prompt, arguments.special)
        answer, fault = _answer(sized, ids, params, arguments, turn)
        if fault and isinstance(prompts, list):  # a script may be reading the answer
            raise WorkbenchError(fault)
        if fault:  # someone who types the turns can see this, and keeps the chat
            announce(f"warning: {fault}")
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
    add("--prompt-cache", metavar="FILE", help="save the prompt's keys and values here, and reuse them in later runs")
    add_sampling(parser)
    add("--backend", choices=BACKENDS, default="numba")
    add("--device", default="auto", metavar="D", help="for torch: auto, cpu, cuda or cuda:N (default: auto)")
    add("--cuda-graphs", action=BooleanOptionalAction, help="default: on with a GPU")
    add("--prefill", choices=MODES, default="batched")
    add("-b", "--batch-size", type=int, default=DEFAULT_BATCH_SIZE, metavar="B", help=f"default: {DEFAULT_BATCH_SIZE}")
    add("-c", "--context", type=int, metavar="CELLS", help="default: enough for the prompt and -n")
    add("--max-model-len", type=int, metavar="N", help="the most tokens of a prompt and its answer together")
    add_kv_type(parser)
    add("--keep", type=int, metavar="N", help="when the context is full, keep its first N tokens and roll over")
    add("-t", "--threads", type=int, help="default: one per core")
    parser.set_defaults(run=generate)

"""The flags of `generate` that say how tokens are chosen. Where llama.cpp has such a flag, ours has its name."""

import json
import re
from argparse import ArgumentParser, Namespace
from typing import Any, NoReturn

from workbench.cli.logits_processors import load_processor
from workbench.engine.sampling_params import DRAFTS, SamplingParams
from workbench.errors import WorkbenchError, first_line
from workbench.files import read_text
from workbench.model.model import Model
from workbench.sources.loader import load

ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
# JSON Schema ignores keys that it does not know, so an object with none of these would allow any answer.
SCHEMA_KEYWORDS = {"type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def _unescaped(text: str) -> str:
    """Turn a typed backslash and n into a newline, and so on. Before any other character, a backslash stays."""
    return re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[0]), text)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it has {name}, which is no JSON number")


def _parsed_schema(text: str, where: str, advice: str) -> dict[str, Any]:
    try:
        schema = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise WorkbenchError(f"{where} is not valid JSON: {first_line(error)}. {advice}") from None
    if not isinstance(schema, dict) or (schema and SCHEMA_KEYWORDS.isdisjoint(schema)):
        raise WorkbenchError(
            f'{where} is no JSON schema: that is an object with a key such as "type" or "properties". '
            'Give the schema itself, such as {"type": "object"}, and not an example of the answer or an API request.'
        )
    return schema


def _schema(arguments: Namespace) -> dict[str, Any] | None:
    given = arguments.json_schema
    if given is not None and (not given.strip() or given.lstrip(" \t\r\n'").startswith("{")):
        advice = "Some shells change the quotes in an argument. Save the schema in a file, and give the file's name."
        return _parsed_schema(given, "--json-schema", advice)
    if (path := arguments.json_schema_file if given is None else given) is None:
        return None
    return _parsed_schema(read_text(path), path, "Correct it there. JSON allows no comments and no trailing commas.")


def _draft(arguments: Namespace) -> str | Model | None:
    if arguments.draft is None and arguments.guesses is not None:
        raise WorkbenchError("--guesses needs a draft to make them. Add --draft lookup, or --draft MODEL.")
    if arguments.draft in (None, *DRAFTS):
        return arguments.draft
    try:
        return load(arguments.draft, arguments.type)
    except WorkbenchError as error:
        raise WorkbenchError(f"--draft takes lookup, grammar or a model. {error}") from error


def sampling_params(arguments: Namespace) -> SamplingParams:
    grammars = sum(flag is not None for flag in (arguments.json_schema, arguments.json_schema_file, arguments.regex))
    if grammars > 1:
        raise WorkbenchError("An answer can follow only one of --json-schema, --json-schema-file and --regex.")
    if arguments.draft == "grammar" and not grammars:
        raise WorkbenchError("--draft grammar drafts the tokens that a grammar forces. Add --json-schema or --regex.")
    if "" in arguments.stop:
        raise WorkbenchError("--stop is empty. To stop at the end of a line, type --stop '\\n' with the quotes.")
    return SamplingParams(
        arguments.max_tokens,
        arguments.temp,
        arguments.top_k,
        arguments.top_p,
        arguments.seed,
        min_p=arguments.min_p,
        repetition_penalty=arguments.repeat_penalty,
        presence_penalty=arguments.presence_penalty,
        frequency_penalty=arguments.frequency_penalty,
        stop=[_unescaped(string) for string in arguments.stop],
        logprobs=arguments.logprobs,
        json_schema=_schema(arguments),
        regex=arguments.regex,
        logits_processors=[load_processor(name) for name in arguments.logits_processor],
        guesses=arguments.guesses,
        draft=_draft(arguments),  # last, because it may load a model
    )


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--max-tokens", type=int, default=128, metavar="N", help="default: 128")
    add("--temp", type=float, default=0.0, metavar="T", help="temperature (default: 0, which is greedy)")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, no limit")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1, no limit")
    add("--min-p", type=float, default=0.0, metavar="P", help="relative to the likeliest token (default: 0, no limit)")
    add("--seed", type=int, help="default: a new one each time")
    add("--repeat-penalty", "--repetition-penalty", type=float, metavar="F", help="1 is none (default: the model's)")
    add("--presence-penalty", type=float, default=0.0, metavar="F", help="for a token in the answer (default: 0)")
    add("--frequency-penalty", type=float, default=0.0, metavar="F", help="for each time it is there (default: 0)")
    add(
        "--stop",
        "-r",
        "--reverse-prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="end the answer before this text, in which \\n is a newline; may be repeated",
    )
    add("--logprobs", type=int, metavar="N", help="list each token's log-probability, and the N likeliest, on stderr")
    add("-j", "--json-schema", metavar="JSON|FILE", help="answer with JSON that fits this schema")
    add("-jf", "--json-schema-file", metavar="FILE", help="the same, always from a file")
    add("--regex", metavar="PATTERN", help="answer with text that matches this regular expression")
    add(
        "--logits-processor",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help="your function NAME(token_ids, logits) -> logits, in a file or a module; may be repeated",
    )
    add(
        "--draft",
        metavar="lookup|grammar|MODEL",
        help="speculate: draft tokens from earlier text, from what the grammar forces, or with a small model",
    )
    add("--guesses", type=int, metavar="N", help="the most draft tokens in a step (default: 7; for a model, 3)")

"""Render a chat template in Jinja's sandbox. A template is a stranger's program, so this runs as a process of its own,
which can be stopped. It answers each line of JSON with one, and imports nothing of the workbench, so it starts fast."""

import contextlib
import functools
import json
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY = 1 << 29
MAX_GROWTH = 1 << 20  # characters that a template may add to the messages


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here its body is just rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    """With the settings and helpers that templates written for transformers expect."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(template)


def render(template: str, variables: dict[str, Any]) -> str:
    text = _compiled(template).render(variables)
    if len(text) > MAX_GROWTH + 2 * len(json.dumps(variables)):
        _refuse("its output is absurdly long")
    return text


if __name__ == "__main__":
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    for line in sys.stdin:
        try:
            reply = {"text": render(**json.loads(line))}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(json.dumps(reply), flush=True)

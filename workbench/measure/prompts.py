"""The text that a measurement runs on: the course's own, or a reader's file."""

import os

from workbench.errors import WorkbenchError, one_of, path_of, whole_number
from workbench.files import read_prompt, shipped
from workbench.model.model import Model


def shipped_prompt(name: str) -> str:
    """The "short" or the "long" prompt that comes with the lessons."""
    return read_prompt(str(shipped("data") / "prompts" / f"{one_of('The prompt', name, ('short', 'long'))}.txt"))


def prompt_text(file: str | os.PathLike[str] | None = None) -> str:
    """A file's text, or without one the long prompt of the lessons."""
    if not file:
        return shipped_prompt("long")
    if not (text := read_prompt(str(path_of("The prompt file", file)))):
        raise WorkbenchError(f"{file} holds no text. Put your prompt in it, or name another file.")
    return text


class Prompt:
    """`prompt_text(file)` as a model's token ids."""

    def __init__(self, model: Model, file: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(model, Model):
            raise WorkbenchError(f"Prompt takes a model from wb.load(), not {model!r:.60}.")
        self.text = prompt_text(file)
        self.ids = model.tokenizer.encode(self.text)
        self.own_tokens = len(self.ids) if file else None  # the length of a reader's own prompt

    def take(self, count: int) -> list[int]:
        """Exactly `count` ids: the text is cut, or repeated."""
        count = whole_number("The number of tokens", count, 0)
        return (self.ids * (count // len(self.ids) + 1))[:count]

"""The history of `generate --chat`, which forgets its oldest turns when it outgrows the context."""

from typing import Any

from workbench.files import announce
from workbench.tokenizer.tokenizer import Tokenizer

Message = dict[str, str]


class Conversation:
    """`options` go to the model's chat template."""

    def __init__(self, tokenizer: Tokenizer, system: str | None, options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[list[Message]] = []  # each a question, and then its answer

    @property
    def has_earlier_turns(self) -> bool:
        return len(self._turns) > 1

    def _encode(self, turns: list[list[Message]]) -> list[int]:
        messages = self._opening + [message for turn in turns for message in turn]
        return self._tokenizer.encode_chat(messages, **self._options)

    def ask(self, question: str, context: int, keep: int | None) -> list[int]:
        """Return the prompt for the next answer. With `keep`, earlier turns are dropped until it fits in `context`.

        Only whole turns go, so that the template's format stays intact.
        """
        self._turns.append([{"role": "user", "content": question}])
        while len(tokens := self._encode(self._turns)) > context and keep is not None and self.has_earlier_turns:
            self._roll_over(keep)
        return tokens

    def _roll_over(self, keep: int) -> None:
        """The system message stays, and so do the turns within the first `keep` tokens if others can go instead."""
        earlier = len(self._turns) - 1
        kept = 0
        while kept < earlier - 1 and len(self._encode(self._turns[: kept + 1])) <= keep:
            kept += 1
        dropped = (earlier - kept + 1) // 2
        del self._turns[kept : kept + dropped]
        announce(f"The context is full, so the chat forgets {dropped} of its {earlier} earlier turns.")

    def answered(self, answer: str) -> None:
        self._turns[-1].append({"role": "assistant", "content": answer})

"""Put a job's updates into OpenAI's shapes: a chunk for each update, or one object for the whole answer."""

import codecs
import time
import uuid
from typing import Any

from workbench.engine.sequence import Logprobs
from workbench.server.bodies import Completion, Generating
from workbench.server.engine_thread import Update
from workbench.tokenizer.tokenizer import Tokenizer

Json = dict[str, Any]


def _joined(updates: list[Update]) -> Update:
    """Return one choice's updates as if they had come in one step."""
    return updates[0]._replace(
        text="".join(update.text for update in updates),
        tokens=[token for update in updates for token in update.tokens],
        logprobs=[logprobs for update in updates for logprobs in update.logprobs],
        finish_reason=updates[-1].finish_reason,
    )


class Reply:
    """The reply to one HTTP request. `prompts` has the token ids of each of its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Generating, prompts: list[list[int]], model_name: str, tokenizer: Tokenizer) -> None:
        self._body = body
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._cached: dict[int, int] = {}  # for each choice that has had an update, its cached prompt tokens
        self._generated = 0

    def chunk(self, update: Update) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": [self._counted(update)]}
        return chunk | {"usage": self._usage()} if self._body.stream_options.continuous_usage_stats else chunk

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self, updates: list[Update]) -> Json:
        by_choice: list[list[Update]] = [[] for _ in self._prompts]
        for update in updates:
            by_choice[update.choice].append(update)
        choices = [self._counted(_joined(own)) for own in by_choice]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _counted(self, update: Update) -> Json:
        if self._body.limit == 0:  # the scheduler has generated one token, because it cannot generate none
            update = update._replace(text="", tokens=[], logprobs=[], finish_reason="length")
        content = self._content(update, is_first=update.choice not in self._cached)
        self._cached[update.choice] = update.cached_tokens
        self._generated += len(update.tokens)
        return {"index": update.choice, **content, "finish_reason": update.finish_reason}

    def _content(self, update: Update, is_first: bool) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = range(0, len(self._prompts), self._body.n)
        prompt_tokens = sum(len(self._prompts[choice]) for choice in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.get(choice, 0) for choice in firsts)},
        }

    def _bytes(self, token: int, special: bool = True) -> bytes:
        return self._tokenizer.token_bytes(token, special)

    def _spelling(self, token: int) -> str:
        """A token that is only part of a character is spelled by its bytes, as OpenAI spells it."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: Completion

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in self._prompts]
        self._offsets = [0] * len(self._prompts)  # the characters of each choice so far

    def _content(self, update: Update, is_first: bool) -> Json:
        echoed = None
        if self._body.echo and is_first:
            given = self._body.given_prompts[update.choice // self._body.n]
            echoed = given if isinstance(given, str) else self._tokenizer.decode(self._prompts[update.choice])
        logprobs = None if self._body.logprobs is None else self._logprobs(update, echoed)
        return {"text": (echoed or "") + update.text, "logprobs": logprobs}

    def _logprobs(self, update: Update, echoed: str | None) -> Json:
        """List the update's tokens, after those of the prompt if it is echoed."""
        scored: list[tuple[int, Logprobs | None]] = list(zip(update.tokens, update.logprobs, strict=False))
        offsets = []
        if echoed is not None:
            prompt = self._prompts[update.choice]
            scored[:0] = zip(prompt, [None, *update.prompt_logprobs], strict=False)  # nothing predicts the first token
            offsets = self._prompt_offsets(prompt, echoed)
            self._offsets[update.choice] = len(echoed)
        for token in update.tokens:
            offsets.append(self._offsets[update.choice])
            self._offsets[update.choice] += len(self._decoders[update.choice].decode(self._bytes(token, special=False)))
        return {
            "tokens": [self._spelling(token) for token, _ in scored],
            "token_logprobs": [logprobs and logprobs.chosen for _, logprobs in scored],
            "top_logprobs": [logprobs and self._top(token, logprobs) for token, logprobs in scored],
            "text_offset": offsets,
        }

    def _prompt_offsets(self, prompt: list[int], echoed: str) -> list[int]:
        """Find each token in the text. A BOS token is not there, nor is a space that SentencePiece has put in front."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offsets = [0]
        for token in prompt:
            spelled = decoder.decode(self._bytes(token))
            forms = (spelled, spelled.removeprefix(" "), spelled if self._bytes(token, special=False) else "")
            found = next((form for form in forms if echoed.startswith(form, offsets[-1])), spelled)
            offsets.append(min(offsets[-1] + len(found), len(echoed)))
        return offsets[:-1]

    def _top(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        """The chosen token is always listed. Of two tokens with one spelling, the likelier counts."""
        top: dict[str, float] = {}
        for other, value in (logprobs.top | {token: logprobs.chosen}).items():
            top.setdefault(self._spelling(other), value)
        return top


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, update: Update, is_first: bool) -> Json:
        """The role comes with the first token. A load tool would take an earlier chunk for that token."""
        message = {"role": "assistant", "content": update.text} if is_first else {"content": update.text}
        logprobs = None
        if self._body.top_count is not None:
            entries = [
                self._entry(token, own.chosen) | {"top_logprobs": [self._entry(*pair) for pair in own.top.items()]}
                for token, own in zip(update.tokens, update.logprobs, strict=True)
                if self._body.ignore_eos or token not in self._tokenizer.end_tokens
            ]
            logprobs = {"content": entries}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._spelling(token), "logprob": logprob, "bytes": list(self._bytes(token))}

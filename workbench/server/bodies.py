"""What a client may send, and how that becomes token ids and options for the scheduler.

The names are OpenAI's, and vLLM's where OpenAI has none. A null counts as a missing field. The values themselves are
checked where the library checks them, in `SamplingParams`.
"""

import json
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from workbench.engine.engine import Engine
from workbench.engine.sampling_params import LogitsProcessor
from workbench.errors import WorkbenchError
from workbench.server import refusal as limits
from workbench.server.grammar_size import written_out_size
from workbench.server.refusal import Refusal

# Fields that we lack. These cannot change an answer, so they are ignored.
HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
}
# And these change nothing while they have one of these values. Any other field is refused.
NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "min_tokens": [0],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "length_penalty": [1],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "modalities": [["text"]],
}
SAMPLING = {
    *("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "regex", "draft", "guesses", "priority"),
}
Bias = Annotated[float, Field(ge=-100, le=100)]
TopCount = Annotated[int, Field(ge=0, le=limits.MOST_TOP_LOGPROBS)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            fault = max(error.errors(include_input=False), key=lambda own: len(own["loc"]))
            place = ".".join(map(str, fault["loc"]))[:100] or "The body"
            raise Refusal(f"{place}: {fault['msg']}.", param=str(fault["loc"][0]) if fault["loc"] else None) from None
        for name, value in (body.model_extra or {}).items():
            if name not in HARMLESS and value not in NEUTRAL.get(name, []):
                raise Refusal(f"This server does not support {name[:100]}. Leave it out.", param=name[:100])
        return body


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(default=None, alias="schema")  # llama-server's form

    def as_schema(self) -> dict[str, Any] | None:
        schema = self.json_schema.json_schema if self.json_schema else self.bare_schema
        if self.type == "json_schema" and schema is None:
            raise Refusal("response_format needs json_schema.schema for this type.", param="response_format")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class Generating(Body):
    """What completions and chat have in common."""

    model: str | None = None
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = Field(0, ge=-1)
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: Bias = 0.0
    frequency_penalty: Bias = 0.0
    logit_bias: dict[str, Bias] = {}
    stop: str | list[str] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    draft: Literal["lookup", "grammar"] | None = None
    guesses: int | None = None
    priority: float = 0

    @property
    def choices(self) -> int:
        """The number of answers that this request asks for."""
        return self.n

    @property
    def top_count(self) -> int | None:
        """How many likeliest tokens to report at each position, or None for no log-probabilities at all."""
        raise NotImplementedError

    @property
    def limit(self) -> int | None:
        """The most tokens of an answer, or None for as many as fit."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def prompts(self, engine: Engine) -> list[list[int]]:
        raise NotImplementedError

    def submissions(self, engine: Engine) -> list[dict[str, Any]]:
        """Return the arguments of `Scheduler.submit` for each choice. Only the engine's settings are read."""
        options = self._options(engine.model.config.vocab_size)
        found = []
        for prompt in self.prompts(engine):
            room = min(engine.max_model_len, engine.context + 1) - len(prompt)
            max_tokens = max(1, room if self.limit is None else self.limit)  # a reply leaves out what is over `limit`
            if max_tokens > room:
                raise Refusal(
                    f"This model's maximum context length is {room + len(prompt):,} tokens. The prompt has "
                    f"{len(prompt):,}, and the answer may need {max_tokens:,}. Shorten the prompt, or lower max_tokens."
                )
            lengths = {"max_tokens": max_tokens, "answer_tokens": max_tokens if self.ignore_eos else None}
            # As in vLLM, each of the n choices has the next seed. As in llama-server, -1 means no seed.
            seeds = [None if self.seed in (None, -1) else ((self.seed or 0) + i) % 2**64 for i in range(self.n)]
            found += [{"prompt": prompt, "seed": seed, **lengths, **options} for seed in seeds]
        return found

    def _options(self, vocab_size: int) -> dict[str, Any]:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stop) > limits.MOST_STOP_STRINGS or any(len(text) > limits.LONGEST_STOP_STRING for text in stop):
            raise Refusal(
                f"stop may have {limits.MOST_STOP_STRINGS} strings of up to {limits.LONGEST_STOP_STRING} characters.",
                param="stop",
            )
        return {name: getattr(self, name) for name in SAMPLING} | {
            "stop": [text for text in stop if text],
            "top_k": max(0, self.top_k),
            "logprobs": self.top_count,
            "json_schema": self._schema(),
            "logits_processors": [_biasing(self.logit_bias, vocab_size)] if self.logit_bias else [],
        }

    def _schema(self) -> str | None:
        schemas = [json.dumps(own) for own in (self.response_format.as_schema(), self.json_schema) if own is not None]
        grammars = schemas + ([] if self.regex is None else [self.regex])
        if len(grammars) > 1:
            raise Refusal("Give only one of response_format, json_schema and regex.", param="response_format")
        if grammars and self.ignore_eos:
            raise Refusal(
                "A schema or a regex decides where its answer ends. Leave ignore_eos out.", param="ignore_eos"
            )
        if (size := self.choices * sum(map(written_out_size, grammars))) > limits.MOST_GRAMMAR_CHARACTERS:
            raise Refusal(
                f"The schema or regex has at least {size:,} characters, counted once for each choice and with its "
                f"repetitions written out. The limit is {limits.MOST_GRAMMAR_CHARACTERS:,}. Shorten it.",
                param="response_format" if schemas else "regex",
            )
        return schemas[0] if schemas else None


def _biasing(bias: dict[str, float], vocab_size: int) -> LogitsProcessor:
    if not all(key.isdecimal() and len(key) < 10 and int(key) < vocab_size for key in bias):
        raise Refusal(f"The keys of logit_bias must be token ids from 0 to {vocab_size - 1}.", param="logit_bias")
    tokens = np.array([int(key) for key in bias])
    amounts = np.array(list(bias.values()), np.float32)

    def add_bias(_: list[int], logits: Any) -> Any:
        logits[tokens] += amounts
        return logits

    return add_bias


def _check_size(characters: int, engine: Engine, param: str) -> None:
    """Refuse text that can never fit before it is tokenised, which would take long."""
    if characters > engine.max_model_len * engine.model.tokenizer.longest_token:
        raise Refusal(
            f"This model's maximum context length is {engine.max_model_len:,} tokens, which {characters:,} characters "
            "exceed. Shorten the text.",
            param=param,
        )


class Completion(Generating):
    prompt: str | list[Any]  # text or token ids, or a list of either
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True
    parse_special: bool = False  # whether a control token's spelling in the prompt becomes that token

    @property
    def given_prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return list(self.prompt) if is_batch else [self.prompt]

    @property
    def choices(self) -> int:
        return self.n * len(self.given_prompts)

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    def prompts(self, engine: Engine) -> list[list[int]]:
        found = []
        for prompt in self.given_prompts:
            if isinstance(prompt, str):
                _check_size(len(prompt), engine, "prompt")
                add_bos = None if self.add_special_tokens else False
                prompt = engine.model.tokenizer.encode(prompt, add_bos, self.parse_special)
            try:
                found.append(engine.token_ids(prompt))
            except WorkbenchError as error:
                raise Refusal(f"prompt: {error}", param="prompt") from None
        return found

    def _options(self, vocab_size: int) -> dict[str, Any]:
        return super()._options(vocab_size) | {"score_prompt": self.echo and self.logprobs is not None}


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    tool_calls: list[Any] = Field([], max_length=0)

    def for_template(self) -> dict[str, Any]:
        """Parts are joined with line breaks, as vLLM joins them."""
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {**(self.model_extra or {}), "role": self.role.replace("developer", "system"), "content": text}


class Chat(Generating):
    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def prompts(self, engine: Engine) -> list[list[int]]:
        messages = [message.for_template() for message in self.messages]
        options = {"add_generation_prompt": self.add_generation_prompt} | self.chat_template_kwargs
        if clash := options.keys() & {"self", "messages"}:
            raise Refusal(f"chat_template_kwargs cannot set {min(clash)}.", param="chat_template_kwargs")
        texts = [str(value) for own in [*messages, options] for name, value in own.items() if name != "role"]
        _check_size(len(messages) + sum(map(len, texts)), engine, "messages")
        return [engine.model.tokenizer.encode_chat(messages, **options)]


class Tokenize(Body):
    """vLLM's names. llama-server's `content` and `add_special` are accepted too."""

    model: str | None = None
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = Field(True, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    parse_special: bool = True  # lm-eval finds the end token's id by tokenising its spelling


class Detokenize(Body):
    model: str | None = None
    tokens: list[int]

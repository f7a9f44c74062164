"""Gemma 4's tokenizer: SentencePiece's spellings and byte fallback, but pieces join by the rank of their merge."""

import re
from collections.abc import Callable

import tokenizers

from workbench.tokenizer.bpe import usable_merges
from workbench.tokenizer.metadata import Metadata
from workbench.tokenizer.spm import SPACE

# The model writes its reasoning and its tool calls between these special tokens. As in llama.cpp, they are not control
# tokens, so they show in an answer. A caller could not otherwise tell the reasoning from the reply.
MARKUP = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
LINES_AND_BREAKS = re.compile("[^\n]+|\n+")


def encoder(file: Metadata, vocabulary: dict[str, int]) -> Callable[[str], list[int]]:
    """Return a function from plain text to token ids. A character that is no token becomes its bytes.

    No rule splits a line into words, so merges run over the whole line. The library keeps the candidate merges in a
    heap, so a line of n characters costs n log n.
    """
    model = tokenizers.models.BPE(vocabulary, usable_merges(file, vocabulary), byte_fallback=True)
    breaks = {spelling: token for spelling, token in vocabulary.items() if not spelling.strip("\n")}

    def encode(text: str) -> list[int]:
        tokens = []
        for run in LINES_AND_BREAKS.findall(text.replace(" ", SPACE)):
            tokens += [breaks[run]] if run in breaks else [piece.id for piece in model.tokenize(run)]
        return tokens

    return encode

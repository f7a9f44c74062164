"""The tokens that end generation because of their spelling, whatever ids a file names. The lists are llama.cpp's."""

from collections.abc import Collection

from workbench.tokenizer import pipeline
from workbench.tokenizer.metadata import Metadata

# Chat models end a turn with one of these, and files often name only one end token.
ALWAYS = {
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|return|>", "<|call|>",
    "<|calls|>", "<|flush|>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>",
    "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[",
}  # fmt: skip
# Code models end a completion with these. They count only if the file names no token for their role.
BY_ROLE = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}
# A spelling does not end generation in a vocabulary that has all the tokens of one of its sets.
EXCEPTIONS = {
    # In the Harmony format and its like, it ends one message of a turn that goes on.
    "<|end|>": [{"<|return|>", "<|call|>"}, {"<|return|>", "<|calls|>"}, {"<|flush|>", "<|call|>"},
                {"<|flush|>", "<|calls|>"}],
    # In Gemma 4 and others, it is an HTML tag.
    "</s>": [{"<|tool_response>"}, {"<|plamo:eos|>"}, {'<rfl:parameter name="'}],
}  # fmt: skip


def spelled_ends(file: Metadata, spellings: Collection[str]) -> set[str]:
    """Those of the vocabulary's `spellings` that end generation."""
    vocabulary = set(spellings)
    unnamed = [own for role, own in BY_ROLE.items() if f"tokenizer.ggml.{role}_token_id" not in file.metadata]
    excepted = {spelling for spelling, signs in EXCEPTIONS.items() if any(map(vocabulary.issuperset, signs))}
    if pipeline.KEY in file.metadata and "<end_of_turn>" in vocabulary:
        excepted.add("</s>")  # a converted Gemma 3 follows transformers, for which it is an HTML tag
    return (ALWAYS.union(*unnamed) - excepted) & vocabulary

"""What a pasted llama-bench line may hold beyond our own flags: ranges, and settings that the workbench has fixed."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

MOST_VALUES = 10_000  # in one list, and measurements in one command


class Fixed(NamedTuple):
    """`same` are the values that ask for what the workbench does anyway."""

    same: tuple[str, ...]
    instead: str


FIXED = {
    "-fa --flash-attn": Fixed(("1", "on", "auto"), "its attention always runs in tiles, as flash attention does"),
    "-mmp --mmap -dio --direct-io": Fixed(("0",), "it loads weights with plain reads"),
    "-lm --load-mode": Fixed(("auto", "none"), "it loads weights with plain reads"),
    "-lzm --lazy-mode": Fixed(("auto", "off"), "it loads all weights at the start"),
    "--repack": Fixed(("1",), "it always packs its weights"),
    "-C --cpu-mask": Fixed(("0x0",), "it pins no threads; use taskset"),
    "--cpu-strict": Fixed(("0",), "it pins no threads; use taskset"),
    "--poll": Fixed(("50",), "its threads poll for as long as a step lasts"),
    "--prio": Fixed(("0",), "it keeps its priority; use nice"),
    "--delay": Fixed(("0",), "it does not pause between tests"),
    "-sm --split-mode": Fixed(("none", "layer"), "it uses one device"),
    "-ts --tensor-split": Fixed(("0",), "it uses one device"),
    "-mg --main-gpu": Fixed(("0",), "choose a card with --device cuda:N"),
    "-dev": Fixed(("auto",), "choose the CPU with -ngl 0, or a card with --device cuda:N"),
    "-ncmoe --n-cpu-moe -nkvo --no-kv-offload -nopo --no-op-offload --no-host": Fixed(("0",), "it uses one device"),
    "-embd --embeddings": Fixed(("0",), "it computes logits only"),
    "-hft --hf-token": Fixed((), "log in with `hf auth login`, or set HF_TOKEN"),
    "--numa": Fixed((), "use numactl"),
    "-ot --override-tensor -fitt --fit-target -fitc --fit-ctx -rpc --rpc": Fixed((), "it uses one device"),
    "-rtr --run-time-repack": Fixed(("1",), "it always packs its weights"),  # ik_llama.cpp's
}


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _range(word: str) -> list[int]:
    """FIRST, FIRST-LAST, FIRST-LAST+STEP or FIRST-LAST*FACTOR."""
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+)(?:([+*])(\d+))?)?", word)):
        raise argparse.ArgumentTypeError(f"{word!r} is no whole number or range, such as 512, 1-4, 0-512+128 or 1-64*2")
    values = [int(match[1])]
    last = int(match[2] or match[1])
    step = int(match[4] or 1)
    while len(values) <= MOST_VALUES:
        following = values[-1] * step if match[3] == "*" else values[-1] + step
        if following <= values[-1] or values[-1] > last:
            raise argparse.ArgumentTypeError(f"the range {word!r} does not rise from its first value to its last")
        if following > last:
            return values
        values.append(following)
    raise argparse.ArgumentTypeError(f"the range {word!r} has more than {MOST_VALUES:,} values")


def counts(text: str) -> list[int]:
    """A comma list of numbers and ranges."""
    return [value for word in words(text) for value in _range(word)]


def layer_counts(text: str) -> list[int]:
    """The same, where -1 means all."""
    return [value for word in words(text) for value in ([-1] if word == "-1" else _range(word))]


def with_layer_lists_joined(command: Sequence[str]) -> list[str]:
    """Turn `-ngl -1,0` into `-ngl=-1,0`, because argparse takes a list that starts with a minus for a flag."""
    joined: list[str] = []
    for word in command:
        if joined and joined[-1] in ("-ngl", "--n-gpu-layers") and word.startswith("-1,"):
            word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


class Parser(argparse.ArgumentParser):
    """argparse reads an unknown `-poll` as `-p oll`, and complains about -p. This names the flag that was typed."""

    flags: frozenset[str] = frozenset()
    typed: Sequence[str] = ()

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action:
        self.flags = self.flags.union(flags)
        return super().add_argument(*flags, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.typed = args or ()
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown and "jupyter_options" not in arguments:  # only `lab` passes options on
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        for word in self.typed:
            is_unknown = re.fullmatch("-[a-z]{2,}", word) and word not in self.flags
            if is_unknown and re.match(f"unrecognized|ambiguous|argument {word[:2]}/", message):
                message = f"there is no flag {word}. Leave it out."
        super().error(message)


def _only(flag: str, fixed: Fixed) -> Callable[[str], str]:
    def check(text: str) -> str:
        if other := [word for word in words(text) if word.lower() not in fixed.same]:
            shown = flag if not fixed.same else f"{flag} {other[0]}"  # never a token
            raise argparse.ArgumentTypeError(f"the workbench lacks {shown}: {fixed.instead}. Leave it out.")
        return text

    return check


def add_fixed_flags(parser: argparse.ArgumentParser) -> None:
    for flags, fixed in FIXED.items():
        for flag in flags.split():
            parser.add_argument(flag, type=_only(flag, fixed), dest="fixed", help=argparse.SUPPRESS)
    # The first three change only how much llama-bench says. Our warm-up always runs, because it loads the kernels.
    parser.add_argument("-v", "--verbose", "--progress", "--no-warmup", action="store_true", help=argparse.SUPPRESS)

"""How `generate` prints one answer: its text on stdout, and all that is known about it on stderr."""

import warnings

from tabulate import tabulate

from workbench.engine.generate import Generation
from workbench.engine.grammar import Grammar
from workbench.files import announce


def print_answer(generation: Generation, chat: bool) -> str:
    """Run the generation, and print its text as it comes. Then print its log-probabilities and timings."""
    assert generation.detokenizer
    pieces = generation.detokenizer.pieces
    # SentencePiece starts a turn with a space. Under a grammar, a space is there because the grammar wants it.
    drops_first_space = chat and not generation.params.has_grammar
    answer = ""
    printed = 0
    arrivals: list[float] = []  # the second at which each token came
    start = generation.engine.clock()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Generation stopped before")  # the command says it with its own flags
            while not generation.finished:
                generation.step_to_next_token()
                arrivals += [generation.engine.clock() - start] * (len(generation.tokens) - len(arrivals))
                text = "".join(pieces[printed:])
                text = text.lstrip(" ") if drops_first_space and not answer else text
                print(text, end="", flush=True)
                printed = len(pieces)
                answer += text
    finally:
        if answer or generation.finish_reason in ("stop", "length"):  # so that an error starts on a line of its own
            print(flush=True)
    if generation.logprobs:
        announce(_logprobs_table(generation))
    announce(_timings(len(generation.prompt) - generation.reused, arrivals))
    announce(f"finish_reason: {generation.finish_reason} ({_cause_of_end(generation)})")
    return answer


def _timings(prompt_tokens: int, arrivals: list[float]) -> str:
    if not arrivals:
        return "No token was generated."
    lines = [f"prefill: {prompt_tokens} tokens in {1000 * arrivals[0]:.0f} ms, {prompt_tokens / arrivals[0]:.1f} tok/s"]
    if steps := len(arrivals) - 1:
        seconds = arrivals[-1] - arrivals[0]
        lines.append(f"decode: {steps} tokens in {1000 * seconds:.0f} ms, {steps / seconds:.1f} tok/s")
    return "\n".join(lines)


def _logprobs_table(generation: Generation) -> str:
    """Return a line for each token of the answer: its text, its log-probability, and the likeliest tokens there."""

    def quoted(token: int) -> str:
        data = generation.engine.model.tokenizer.token_bytes(token, special=True)
        try:
            return repr(data.decode())
        except UnicodeDecodeError:  # a part of a character
            return repr(data)

    lines = [["token", "logprob", *(["likeliest"] if generation.params.logprobs else [])]]
    for token, logprob, top in zip(
        generation.tokens, generation.logprobs or (), generation.top_logprobs or (), strict=True
    ):
        lines.append(
            [quoted(token), f"{logprob:.3f}", *(f"{quoted(other)} {value:.3f}" for other, value in top.items())]
        )
    return tabulate(lines, tablefmt="plain", disable_numparse=True, colalign=("left", "right"))


def _stop_string(generation: Generation) -> str | None:
    """Return the stop string that ended the answer, if one did. The tokens still spell it, after the text."""
    spelled = b"".join(map(generation.engine.model.tokenizer.token_bytes, generation.tokens))
    rest = spelled.decode(errors="replace")[len(generation.text) :]
    return next((string for string in generation.params.stop if rest.startswith(string)), None)


def was_cut_by_the_cache(generation: Generation) -> bool:
    return generation.finish_reason == "length" and len(generation.tokens) < generation.params.max_tokens


def _cause_of_end(generation: Generation) -> str:
    if was_cut_by_the_cache(generation):
        return "the context is full"
    if generation.finish_reason == "length":
        return f"the answer has reached -n {generation.params.max_tokens}"
    string = _stop_string(generation)
    return "the model ended its answer" if string is None else f"the stop string {string!r}"


def grammar_fault(generation: Generation) -> str | None:
    """If the answer ended before its JSON or its regular expression was complete, return a message that says so."""
    params = generation.params
    if not params.has_grammar:
        return None
    tokenizer = generation.engine.model.tokenizer
    if string := _stop_string(generation):
        advice = f"The stop string {string!r} cut it. Leave that --stop out."
    elif Grammar(tokenizer, params).allowed(generation.tokens)[min(tokenizer.end_tokens)]:
        return None
    elif was_cut_by_the_cache(generation):
        advice = "It needs a larger context."
    else:
        advice = f"It was cut at -n {params.max_tokens}. Raise -n, or let the grammar allow only shorter answers."
    return f"The answer is {'unfinished JSON' if params.regex is None else 'not a whole match of --regex'}. {advice}"

"""How costly a JSON schema or a regular expression is to start. That work holds up every other request."""

import re

from workbench.server.refusal import MOST_GRAMMAR_CHARACTERS

# An escaped character, a class such as [a-z)], a parenthesis, or a repetition with its least count
PIECE = re.compile(r'\\.|\[[^\[\]"]*\]|\(|\)|\{(\d{1,9})\d*+[,}]')


def written_out_size(grammar: str) -> int:
    """Return the grammar's length plus its repetitions, which llguidance writes out.

    `a{1000}` adds 1,000. Nested repetitions multiply, so `(a{30}){40}` adds 1,200. Counting stops past the limit.
    """
    added = [0]  # for the whole text, and for each group that is open
    closed = 0  # what the group that has just ended adds
    for piece in PIECE.finditer(grammar, 0, MOST_GRAMMAR_CHARACTERS):
        if piece[1]:
            count = int(piece[1])
            added[-1] += closed * max(0, count - 1) if closed and grammar[piece.start() - 1] == ")" else count
        elif piece[0] == "(":
            added.append(0)
        elif piece[0] == ")" and len(added) > 1:
            closed = added.pop()
            added[-1] += closed
        if added[-1] > MOST_GRAMMAR_CHARACTERS:
            break
    return len(grammar) + sum(added)

# Written by check(), and again each time that this part passes. Checksum: 525d9168
from workbench.lab import check, mine


def previous_tokens(pool, seq, position, n):
    found = []
    for wanted in range(position - n, position):
        count = mine.count_before(pool, seq, wanted + 1)
        found.append(pool.tokens[pool.index[seq][count - 1]] if count else -1)
    return found

# Written by check(), and again each time that this part passes. Checksum: 48f92556
import numpy as np
from workbench.lab import check, mine


def run_plan(weights, pool, chosen):
    tokens = []
    positions = []
    seqs = []
    ready = {}  # the last row of each request that gets a token
    for request, rows in chosen:
        tokens += (request.prompt + request.output)[request.fed : request.fed + rows]
        positions += list(range(request.fed, request.fed + rows))
        seqs += [request.seq] * rows
        request.fed += rows
        if not request.pending:
            ready[request] = len(tokens) - 1
    x = mine.pool_step(weights, pool, tokens, np.array(positions), np.array(seqs))
    if ready:
        scores = mine.logits(weights, x[list(ready.values())])  # (ready, vocab_size)
        for request, row in zip(ready, scores, strict=True):
            request.output.append(int(row.argmax()))

# Written by check(), and again each time that this part passes. Checksum: 6d06c6e7


def plan(running, budget):
    chosen = []
    for request in sorted(running, key=lambda request: not request.output):
        rows = min(request.pending, budget)
        if rows:
            chosen.append((request, rows))
        budget -= rows
    return chosen

# Written by check(), and again each time that this part passes. Checksum: d8b00038


def count_before(pool, seq, position):
    cells = pool.index[seq]
    low = 0
    high = len(cells)
    while low < high:
        middle = (low + high) // 2
        if pool.positions[cells[middle]] < position:
            low = middle + 1
        else:
            high = middle
    return low

# Written by check(), and again each time that this part passes. Checksum: 74c6b712
from workbench.lab import check, mine


def remove(pool, seq, start, stop):
    span = slice(mine.count_before(pool, seq, start), mine.count_before(pool, seq, stop))
    for cell in pool.index[seq][span]:
        pool.owners[cell].remove(seq)
        if not pool.owners[cell]:
            pool.positions[cell] = -1
            pool.free.append(cell)
    del pool.index[seq][span]

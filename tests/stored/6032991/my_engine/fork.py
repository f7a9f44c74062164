# Written by check(), and again each time that this part passes. Checksum: 609d8dc0
from workbench.lab import check, mine


def fork(pool, source, target, stop):
    shared = pool.index[source][: mine.count_before(pool, source, stop)]
    for cell in shared:
        pool.owners[cell].add(target)
    pool.index[target] = shared

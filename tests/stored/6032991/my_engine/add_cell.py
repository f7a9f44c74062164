# Written by check(), and again each time that this part passes. Checksum: fbf05af9


def add_cell(pool, seq, position, token):
    cell = pool.free.pop()
    pool.tokens[cell] = token
    pool.positions[cell] = position
    pool.owners[cell].add(seq)
    pool.index[seq].append(cell)
    return cell

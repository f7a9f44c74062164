# Written by check(), and again each time that this part passes. Checksum: 2b7305fa


def embed(weights, tokens):
    return weights.embedding[tokens]

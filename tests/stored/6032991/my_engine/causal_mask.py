# Written by check(), and again each time that this part passes. Checksum: 5feaafb6


def causal_mask(query_positions, key_positions):
    return key_positions[None, :] <= query_positions[:, None]

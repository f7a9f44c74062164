"""The architecture: config, families, weights, RoPE and weight formats."""

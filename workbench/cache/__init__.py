"""Which token of which sequence sits in which cell of the KV cache. No tensors, no backend."""

"""The KV cache's bookkeeping: which token of which sequence is in which cell, and where its keys and values are.

Read `cells.py` and then `kv_cache.py`. The tensors themselves belong to a backend.
"""

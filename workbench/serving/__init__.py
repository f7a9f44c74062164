"""Many requests on one engine: continuous batching, its policies, and shared prefixes."""

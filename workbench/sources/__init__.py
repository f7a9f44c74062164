"""Where models come from: GGUF files, the hub, conversion, and synthetic shapes."""

"""GGUF and Hugging Face files in; config, weights and tokenizer out."""

"""Steps, the forward pass, the prefill modes, decode and sampling."""

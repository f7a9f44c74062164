"""Steps, the forward pass, the prefill modes, sampling, and the decode loop."""

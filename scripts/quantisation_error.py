"""How far a trained model's quantised logits lie from its F16 ones, in the workbench and in llama.cpp.

llama-cpp-python quantises the model, and both engines read that file. The text is the course's own.
"""

import argparse
import ctypes
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np
from scipy.special import log_softmax

import workbench as wb
from workbench import lab

TOKENS = 512


def our_logits(path: Path, ids: list[int]) -> np.ndarray:
    return wb.Engine(wb.load(path), context=TOKENS).step(wb.Step(ids, range(TOKENS), [0] * TOKENS, [True] * TOKENS))


def their_logits(path: Path, ids: list[int]) -> np.ndarray:
    peer = llama_cpp.Llama(str(path), n_ctx=TOKENS, logits_all=True, verbose=False)
    peer.eval(ids)
    return peer.scores[:TOKENS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("types", nargs="+", help="as llama-quantize names them, such as Q4_K_M")
    arguments = parser.parse_args()
    model = wb.load(arguments.model, "f16")
    ids = lab.Prompt(model, "").take(TOKENS)
    exact = log_softmax(our_logits(model.path, ids), axis=1)
    for name in arguments.types:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "quantised.gguf"
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
            llama_cpp.llama_model_quantize(bytes(model.path), bytes(path), ctypes.byref(settings))
            errors = (exact - log_softmax(logits(path, ids), axis=1) for logits in (our_logits, their_logits))
            ours, theirs = ((np.exp(exact) * error).sum(axis=1).mean() for error in errors)
        print(f"{name}: mean KL divergence {ours:.4f} here, and {theirs:.4f} in llama.cpp", flush=True)


if __name__ == "__main__":
    main()

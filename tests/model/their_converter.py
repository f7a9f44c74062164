"""Run llama.cpp's converter on tiny folders: `python their_converter.py LLAMA_CPP_SOURCE FOLDER...`.

It writes `theirs.gguf` into each folder, with every tensor merged that the converter can merge.
"""

import runpy
import sys
from pathlib import Path


def main(source, *folders):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion import base, gemma, llama, qwen

    # The converter knows a tokenizer only by its checksum, and the folders have a stand-in.
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for model in (base.TextModel, gemma.Gemma4Model, llama.LlamaModel, qwen.Qwen2MoeModel):
        model.set_vocab = base.TextModel._set_vocab_gpt2
    for folder in folders:
        output = str(Path(folder) / "theirs.gguf")
        sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", output, "--fuse-qkv", "--fuse-gate-up-exps"]
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The number formats of vLLM, SGLang and TensorRT-LLM, and which of a model's tensors are stored in them."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.cost.blueprint import Blueprint
from workbench.errors import WorkbenchError


class Precision(NamedTuple):
    bits: float  # of a weight, with its share of the scales
    needs_bits: int  # the narrowest floats that a device's tensor cores must have to multiply by it faster
    speedup: int  # over FP16 on such a device


PRECISIONS = {
    "bf16": Precision(16, 16, 1),
    "f16": Precision(16, 16, 1),
    "fp8": Precision(8, 8, 2),
    "fp4": Precision(4.5, 4, 4),  # NVFP4: an 8-bit scale for every 16 weights
    "mxfp4": Precision(4.25, 4, 2),  # an 8-bit scale for every 32 weights. The activations have 8 bits.
}
# The matrices that can be quantised, by GGUF name, with the names that transformers has for them in a layer.
MODULES = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_out": "linear_attn.out_proj",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "out_proj")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": f"mlp.experts.0.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
}
# What some families call a part of those names. "Linear" is the class of all those modules.
SYNONYMS = {
    "language_model.": "",
    "shared_experts": "shared_expert",
    "block_sparse_moe": "mlp",
    "feed_forward": "mlp",
    "Linear": "*",
}
EXCLUDING_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class Quantisation(NamedTuple):
    """A module is quantised if it matches a pattern of `targets`, and none of `excluded`."""

    name: str
    excluded: Sequence[str] = ()
    targets: Sequence[str] = ("*",)
    experts_path: str = "mlp.experts"

    def covers(self, tensor: str) -> bool:
        """Embeddings, the output matrix, routers and vectors always keep 16 bits. MXFP4 is only for routed experts."""
        if not (found := re.fullmatch(r"blk\.(\d+)\.(.*)\.weight", tensor)) or found[2] not in MODULES:
            return False
        if self.name == "mxfp4" and not found[2].endswith("_exps"):
            return False
        module = f"model.layers.{found[1]}.{MODULES[found[2]]}"
        module = module.replace("mlp.experts", self.experts_path)
        return any(_matches(own, module) for own in self.targets) and not any(
            _matches(own, module) for own in self.excluded
        )

    def bytes_per_weight(self, blueprint: Blueprint) -> dict[str, float]:
        return {name: PRECISIONS[self.name].bits / 8 if self.covers(name) else 2 for name in blueprint.shapes}


def _matches(pattern: str, module: str) -> bool:
    """A pattern is "re:" and a regular expression, or part of a module's path with wildcards."""
    for theirs, ours in SYNONYMS.items():
        pattern = pattern.replace(theirs, ours)
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), module) is not None
    if "*" in pattern:
        return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*") or fnmatch.fnmatchcase(module, pattern)
    return f".{pattern}." in f".{module}."


def read_quantisation(name: str, settings: dict[str, Any], model_type: str) -> Quantisation:
    """Read a `quantization_config`, as transformers, ModelOpt and compressed-tensors write it."""
    settings = settings | settings.get("quantization", {})
    method = str(settings.get("quant_algo") or settings.get("quant_method")).lower()
    if method == "compressed-tensors":
        groups = [group["weights"] for group in settings["config_groups"].values()]
        kinds = {f"{own['type']}{own['num_bits']}" + "/32" * (own.get("group_size") == 32) for own in groups}
        method = " and ".join(sorted(kinds))
    names = {"fp8": "fp8", "fbgemm_fp8": "fp8", "float8": "fp8", "nvfp4": "fp4", "float4": "fp4", "mxfp4": "mxfp4"}
    if method not in names:
        raise WorkbenchError(
            f"{name} is quantised with {method:.40}, whose memory an estimate cannot count. It knows FP8, FP4 and "
            "MXFP4. Name the unquantised model, and a weight type."
        )
    excluded = [str(own) for key in EXCLUDING_KEYS for own in settings.get(key) or ()]
    targets = [str(own) for group in settings.get("config_groups", {}).values() for own in group.get("targets", ())]
    # Gemma 4's experts stand beside its dense mlp, and not inside it.
    return Quantisation(
        names[method], excluded, targets or ["*"], "experts" if "gemma4" in model_type else "mlp.experts"
    )

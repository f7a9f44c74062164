"""Find the model that an estimate is about, whether or not the engine could run it."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from workbench.cost.blueprint import Blueprint
from workbench.cost.large_families import READERS, read_blueprint
from workbench.cost.precisions import Quantisation, read_quantisation
from workbench.errors import WorkbenchError, plain_spelling
from workbench.files import shipped
from workbench.model.config import Config
from workbench.model.model import Model
from workbench.sources.hf_config import ARCHITECTURES, read_hf_config
from workbench.sources.hf_defaults import text_settings
from workbench.sources.hf_folder import read_json
from workbench.sources.loader import DEFAULT_MODEL, Source
from workbench.sources.outline import MODELOPT_FILE, ConfigFile, Outline, find_source, outline_of_config


class Subject(NamedTuple):
    name: str
    blueprint: Blueprint
    outline: Outline | None  # if the engine has its family
    quantisation: Quantisation | None = None  # that its config.json states

    def quantised(self, weight_type: str | None) -> Quantisation:
        """Return the model's own quantisation, unless `weight_type` names another. MXFP4 is a kind of FP4."""
        own = self.quantisation or Quantisation("bf16")
        if weight_type in (None, own.name, own.name.removeprefix("mx")):
            return own
        if weight_type == "mxfp4" and not self.blueprint.experts:
            raise WorkbenchError(f"MXFP4 is for routed experts, and {self.name} has none. Take fp4.")
        return Quantisation(str(weight_type))


def served_shapes() -> dict[str, dict[str, Any]]:
    """The sizes of the large models whose published speeds the servers are fitted to, under config.json's names."""
    return dict(json.loads((shipped("data") / "devices" / "shapes.json").read_bytes()))


def _of_settings(name: str, path: Path, hf: dict[str, Any]) -> Subject:
    try:
        stated = hf.get("quantization_config") or (hf.get("text_config") or {}).get("quantization_config")
        if not stated and path.name == "config.json" and os.path.isfile(beside := path.with_name(MODELOPT_FILE)):
            stated = read_json(beside)
        quantisation = read_quantisation(name, stated, str(hf.get("model_type"))) if stated else None
        if quantisation:
            quantisation.covers("blk.0.ffn_up_exps.weight")  # a faulty pattern shows now
        hf = hf | {"quantization_config": None}
        if hf.get("text_config"):
            hf["text_config"] = hf["text_config"] | {"quantization_config": None}
        kind = text_settings(hf).get("model_type")
        try:
            config = read_hf_config(path.parent, hf)[0]
        except WorkbenchError as error:
            if kind in READERS:
                return Subject(name, read_blueprint(hf), None, quantisation)
            if kind in ARCHITECTURES:
                raise
            raise WorkbenchError(
                f"{name} has the model_type {kind!r:.40}, whose memory an estimate cannot count. It knows "
                f"{', '.join(dict.fromkeys([*ARCHITECTURES, *READERS]))}."
            ) from error
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise WorkbenchError(f"{path} has a missing or unusable value: {error}.") from error
    return Subject(name, Blueprint.of(config), outline_of_config(name, config), quantisation)


def subject(source: Source | Model | Config | None) -> Subject:
    if isinstance(source, str) and not os.path.exists(source):
        for name, settings in served_shapes().items():
            if plain_spelling(source) == plain_spelling(name):
                return _of_settings(name, Path(name), settings)
    found = find_source(DEFAULT_MODEL if source is None else source, also_known=served_shapes())
    if isinstance(found, ConfigFile):
        return _of_settings(*found)
    return Subject(found.name, Blueprint.of(found.config), found)

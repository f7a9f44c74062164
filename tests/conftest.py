import pytest

import workbench as wb
from workbench.model.config import Config
from workbench.model.synth import write_random_model
from workbench.model.tensors import WEIGHT_TYPES

# No size is a multiple of a tile, and the head size is not width ÷ heads.
ODD = Config(layers=2, width=96, ffn_width=160, heads=6, kv_heads=2, head_size=24, vocab_size=517, context=512)


@pytest.fixture(scope="session")
def odd_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "odd.gguf"
    write_random_model(ODD, "odd", WEIGHT_TYPES["f32"], path)
    return path


@pytest.fixture(scope="session")
def model(odd_file):
    return wb.load(odd_file, "f16")


@pytest.fixture
def engine(model):
    return wb.Engine(model, context=256)

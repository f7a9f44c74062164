import json

import pytest
import tokenizers

import workbench as wb
from tests.hf_models import byte_level_tokenizer, save_random_model, sentencepiece_tokenizer
from tests.support import ROOT
from workbench.model.formats import WEIGHT_TYPES
from workbench.sources.load import convert


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 0.7}}, "RoPE setting 'mscale'"),
        ({"intermediate_size": 100}, "has shape"),
        ({"rms_norm_eps": None}, "missing or unusable"),
    ],
)
def test_a_folder_that_cannot_be_converted_leaves_no_file(tmp_path, change, cause):
    save_random_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(wb.WorkbenchError, match=cause):
        convert(tmp_path, WEIGHT_TYPES["f16"], tmp_path / "out" / "m.gguf")
    assert not list(tmp_path.glob("out/*"))


def test_a_sentencepiece_tokenizer_survives(tmp_path):
    save_random_model(tmp_path)
    library = sentencepiece_tokenizer()
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = wb.load_tokenizer(tmp_path)
    for text in ("The baker's 12 ovens,\n  naïve 🙂", " the  oven", (ROOT / "data/prompts/long.txt").read_text()):
        assert tokenizer.encode(text, add_bos=False) == library.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_byte_level_tokenizer_survives(tmp_path):
    save_random_model(tmp_path)
    text = "The baker's 12 ovens,\n  naïve 🙂"
    assert wb.load_tokenizer(tmp_path).encode(text) == byte_level_tokenizer().encode(text).ids


def test_phi3_drops_whitespace_after_special_tokens_whatever_its_folder_is_called(tmp_path):
    save_random_model(tmp_path / "model", "phi3")
    library = sentencepiece_tokenizer()
    library.add_special_tokens([tokenizers.AddedToken("<|user|>", rstrip=True, normalized=False)])
    library.save(str(tmp_path / "model/tokenizer.json"))
    assert (
        wb.load_tokenizer(tmp_path / "model").encode("<|user|>\nThe", False, special=True)
        == library.encode("<|user|>\nThe").ids
    )

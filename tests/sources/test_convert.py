"""Converting a folder, where no oracle is needed. `test_like_transformers.py` has the comparisons."""

import warnings

import pytest

import workbench as wb
from tests.sources.folders import byte_level_tokenizer, save_llama, sentencepiece_tokenizer
from tests.support import ROOT, edit_json
from workbench.cli import main
from workbench.model.formats import WEIGHT_TYPES
from workbench.sources.loader import convert


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "gpt2"}, "model_type 'gpt2'"),
        ("config.json", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn", "mscale": 0.7}}, "RoPE setting 'mscale'"),
        ("config.json", {"intermediate_size": 100}, "has shape"),
        ("config.json", {"rms_norm_eps": None}, "missing or unusable"),
        ("config.json", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("adapter_config.json", {"peft_type": "LORA"}, "LoRA adapter"),
        ("hadamard_packing.json", {"kind": "hadamard-weight-fold"}, "rotated basis"),
        ("generation_config.json", {"stop_strings": ["\n"]}, "stop_strings.*pass stop="),
        ("generation_config.json", {"suppress_tokens": [5]}, "suppress_tokens"),
        ("generation_config.json", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, "add_prefix_space"),
        ("tokenizer_config.json", {"tokenizer_class": "GemmaTokenizer"}, "class GemmaTokenizer"),
        ("tokenizer.json", {"model": {"type": "WordLevel", "vocab": {"a": 2}, "unk_token": "a"}}, "WordLevel"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name_and_leaves_no_file(tmp_path, file, change, cause):
    edit_json(save_llama(tmp_path) / file, **change)
    with pytest.raises(wb.WorkbenchError, match=cause):
        convert(tmp_path, WEIGHT_TYPES["f16"], tmp_path / "out" / "m.gguf")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("model_type", "settings"), [("llama", {}), ("granite", {"auto_map": {"AutoTokenizer": ["own.Novel", None]}})]
)
def test_an_unknown_tokenizer_class_is_refused_until_the_folder_names_a_known_one(tmp_path, model_type, settings):
    file = save_llama(tmp_path, model_type=model_type) / "tokenizer_config.json"
    edit_json(file, tokenizer_class="Novel", **settings)
    with pytest.raises(wb.WorkbenchError, match=r'class Novel.*"tokenizer_class": "PreTrainedTokenizerFast"'):
        wb.load(tmp_path)
    edit_json(file, tokenizer_class="PreTrainedTokenizerFast")
    assert wb.load_tokenizer(tmp_path).encode("The oven") == byte_level_tokenizer().encode("The oven").ids


def test_the_models_own_repetition_penalty_is_the_default(tmp_path):
    def answer(model, **options):
        return list(wb.Generation(wb.Engine(model, "reference"), [5, 6], wb.SamplingParams(40, **options)))

    plain = wb.load(save_llama(tmp_path))
    edit_json(tmp_path / "generation_config.json", repetition_penalty=1.5)
    with warnings.catch_warnings(action="error", category=UserWarning):
        penalised = wb.load(tmp_path)
    assert answer(penalised) == answer(plain, repetition_penalty=1.5) != answer(plain)
    assert answer(penalised, repetition_penalty=1) == answer(plain)


@pytest.mark.parametrize("command", ["convert hf", "synth tiny"])
def test_a_command_keeps_the_earlier_file_and_deletes_a_killed_writes_leftover(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    save_llama(tmp_path / "hf")
    (tmp_path / "m.gguf").write_text("mine")
    (tmp_path / ".m.gguf.0123abcd.partial").write_text("left by a killed process")
    assert main([*command.split(), "-o", "m.gguf"]) == 0 and wb.load("m.gguf")
    assert [file.read_text() for file in tmp_path.glob("earlier/*/*")] == ["mine"]
    assert {file.name for file in tmp_path.iterdir()} == {"hf", "m.gguf", "earlier"}


def test_a_conversion_that_fails_leaves_the_earlier_file_in_place(tmp_path):
    save_llama(tmp_path / "hf", intermediate_size=100)
    (output := tmp_path / "m.gguf").write_text("mine")
    assert main(["convert", str(tmp_path / "hf"), "-o", str(output)]) == 1
    assert output.read_text() == "mine" and {file.name for file in tmp_path.iterdir()} == {"hf", "m.gguf"}


def test_a_sentencepiece_tokenizer_survives(tmp_path):
    save_llama(tmp_path)
    library = sentencepiece_tokenizer()
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = wb.load_tokenizer(tmp_path)
    for text in ("The baker's 12 ovens,\n  naïve 🙂", " the  oven", (ROOT / "data/prompts/long.txt").read_text()):
        assert tokenizer.encode(text, add_bos=False) == library.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_byte_level_tokenizer_survives(tmp_path):
    save_llama(tmp_path)
    text = "The baker's 12 ovens,\n  naïve 🙂"
    assert wb.load_tokenizer(tmp_path).encode(text) == byte_level_tokenizer().encode(text).ids

"""An argument of the wrong type, to a model or its tokenizer, is a WorkbenchError and is never taken for true."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from workbench import lab

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("wb.load(b'm.gguf')", "named by a path"),
        ("wb.load(model)", "named by a path"),
        ("wb.load(np.ones(3))", "named by a path"),
        ("wb.load('a\\0b')", "must be a path"),
        ("wb.load('x' * 5000)", "Cannot open"),
        ("wb.load('~nobody-at-all/m.gguf')", "Cannot open"),
        ("wb.load('synth:tiny', 8)", "weight_type"),
        ("wb.load('synth:tiny', ['f16'])", "weight_type"),
        ("wb.load('synth:tiny', '')", "weight_type"),
        ("wb.load_tokenizer(3.5)", "named by a path"),
        ("lab.load_slice(model, 'f16')", "shape"),
        ("lab.load_slice('tiny', None)", "weight_type"),
        ("lab.load_slice('tiny', 'f16', '2')", "layers"),
        ("model.with_window('8')", "window"),
        ("model.with_window(None)", "window"),
        ("model.config.kv_bytes_per_token(16)", "kv_type"),
        ("model.config.visible_kv_bytes('8')", "tokens"),
        ("model.config.visible_kv_bytes(-1)", "tokens"),
        ("model.config.experts_touched(None)", "rows"),
        ("replace(ODD, architecture='gpt2')", "architecture"),
        ("replace(ODD, tied='False')", "tied"),
        ("replace(ODD, global_layers=1)", "global_layers"),
        ("replace(ODD, experts=None)", "experts"),
        ("tokenizer.encode(None)", "str"),
        ("tokenizer.encode('a', add_bos='False')", "add_bos"),
        ("tokenizer.encode('a', special='no')", "special"),
        ("tokenizer.decode([1], special='False')", "special"),
        ("tokenizer.decode(None)", "Token ids"),
        ("tokenizer.encode_chat('Hi')", "A chat is a list"),
        ("tokenizer.encode_chat(HI, add_generation_prompt='False')", "add_generation_prompt"),
        ("tokenizer.encode_chat(HI, enable_thinking='no')", "enable_thinking"),
        ("tokenizer.encode_chat(HI, tools={'name': 'add'})", "tools must be a list"),
    ],
)
def test_it_is_refused_by_name(model, call, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        eval(call, globals(), {"model": model, "tokenizer": model.tokenizer})


def test_numpys_numbers_make_a_config_that_can_be_written():
    config = replace(ODD, layers=np.int64(1), rope_base=np.float32(500), tied=np.True_, global_layers=[np.int32(0)])
    stored = lab.load_slice(config, "f32").config
    assert (stored.layers, stored.rope_base, stored.tied, stored.global_layers) == (1, 500, True, (0,))

import json

import numpy as np
import pytest

import workbench as wb
from tests.support import TRACES
from workbench import lab

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-01-31 23:59:59.5000000,300,40
2024-02-01 00:00:01.7500000,12,1
"""
MOONCAKE = """{"timestamp": 1000, "input_length": 600, "output_length": 9, "hash_ids": [0, 1]}
{"timestamp": 3250, "input_length": 700, "output_length": 2, "hash_ids": [0, 2]}
"""
BURSTGPT = """Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,300,40,340,Conversation log
6,GPT-4,77,0,77,API log
7.25,ChatGPT,12,1,13,API log
"""
VIDUR = """arrived_at,num_prefill_tokens,num_decode_tokens
0.0,300,40
2.25,12,1
"""


def mooncake(times, **more):
    return "".join(json.dumps({"timestamp": t, "input_length": 480, "output_length": 8} | more) + "\n" for t in times)


def vidur(times):
    return VIDUR.splitlines(True)[0] + "".join(f"{time},5,5\n" for time in times)


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "trace").write_bytes(text.encode(encoding))
    return lab.read_trace(tmp_path / "trace", **options)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (AZURE, "utf-8"),
        (BURSTGPT, "utf-8"),
        (VIDUR, "utf-8"),
        (AZURE.replace("ContextTokens", "Context tokens").replace("\n", "\r"), "utf-8"),
        (AZURE.replace("300,40", "3.00E+02,40.0"), "utf-8"),
        (AZURE.replace("\n", "\r\n"), "utf-8-sig"),
        (AZURE.replace(",", "\t"), "utf-16"),
        ("My trace;;\n\n" + AZURE.replace(",", ";").lower() + ";;\n", "utf-8"),
        ("\n".join(AZURE.splitlines()[i] for i in (0, 2, 1)), "utf-8"),
    ],
)
def test_csv_formats_as_they_get_saved(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).calls == [(0, 300, 40, (), 0), (2.25, 12, 1, (), 0)]


def test_mooncakes_format(tmp_path):
    workload = read(tmp_path, MOONCAKE)
    assert workload.calls == [(0, 600, 9, (0, 1), 0), (2.25, 700, 2, (0, 2), 0)] and workload.block_tokens == 512


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no requests"),
        (AZURE.replace("2024-02-01 00:00:01.7500000", "00:01.8"), "line 3: .*spreadsheet"),
        (AZURE.replace("300", '"1,300"'), "line 2: ContextTokens must be a whole number"),
        (AZURE.replace("300", "1,300"), "line 2: it has 4 columns"),
        (AZURE.replace("300", "1.000"), "line 2: ContextTokens must be a whole number"),
        (AZURE.replace(",40", ",-4"), "line 2: GeneratedTokens"),
        (MOONCAKE[:-9], "line 2: it is not one whole JSON object"),
        (MOONCAKE.replace("3250", "NaN"), "line 2: timestamp"),
        (AZURE.replace("ContextTokens", "Input"), "line 1: .*called ContextTokens.*'Input'"),
        (BURSTGPT.replace("Timestamp", "When"), "BurstGPT's format needs one column called Timestamp"),
        (MOONCAKE.replace("output_length", "out"), "needs the key output_length.*'out'"),
        ("a,b,c\n1,2,3\n", "no known header, and starts with 'a,b,c'"),
        (VIDUR.replace(",", ";").replace(".", ","), "line 2: arrived_at must be a number"),
        (vidur([]), "no requests under its header"),
    ],
)
def test_a_bad_line_is_named(tmp_path, text, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "unit", "gap"),
    [
        (mooncake([0, 0.25, 0.5]), "s", 0.25),
        (mooncake([second // 4 for second in range(41)]), "s", 0.25),
        (mooncake([1_700_000_000, 1_700_000_002]), "s", 2),
        (mooncake([1_700_000_000 * 10**9, 1_700_000_002 * 10**9]), "ns", 2),
        (mooncake(range(0, 10**7, 500_000)), "us", 0.5),
        (vidur(range(0, 10_000, 500)), "ms", 0.5),
        (vidur([1_700_000_000_000, 1_700_000_000_500]), "ms", 0.5),
    ],
)
def test_a_unit_that_the_times_contradict_is_refused_until_it_is_given(tmp_path, text, unit, gap):
    with pytest.raises(wb.WorkbenchError, match="--time-unit"):
        read(tmp_path, text)
    assert read(tmp_path, text, time_unit=unit).rate == pytest.approx(1 / gap)


def test_a_block_size_that_the_ids_contradict_is_refused_until_it_is_given(tmp_path):
    text = "".join(mooncake([1000 * line], hash_ids=[0, *range(100 * line + 1, 100 * line + 30)]) for line in (0, 1))
    for options in ({}, {"block_tokens": 8}):
        with pytest.raises(wb.WorkbenchError, match=r"line 1: .*--block-tokens.*perhaps 16"):
            read(tmp_path, text, **options)
    first, second = read(tmp_path, text, block_tokens=16).prompts(32000)
    assert first[:16] == second[:16] and first[16] != second[16]


def test_only_the_wanted_requests_are_read(tmp_path):
    assert len(read(tmp_path, vidur(range(50_000)) + "\xff,no,request\n", "latin-1", requests=50)) == 50


def test_the_first_requests_of_an_unsorted_trace_are_the_earliest(tmp_path):
    assert [call.second for call in read(tmp_path, vidur([50, 40, 30, 20, 3, 1]), requests=3).calls] == [0, 2, 19]


def public(name):
    if not (TRACES / name).exists():
        pytest.skip(f"needs {name} in WORKBENCH_TRACES")
    return lab.read_trace(TRACES / name)


def test_azures_own_file():
    calls = public("AzureLLMInferenceTrace_conv.csv").calls
    assert len(calls) == 19_366 and np.median([call[1:3] for call in calls], axis=0).tolist() == [1020, 129]


def test_sharing_prefixes_shortens_the_waits_in_mooncakes_own_file():
    workload = public("mooncake_conversation_first_1500.jsonl").first(300).scaled(length=1 / 32)
    estimate = wb.estimate("llama-3-8b", "m4-max", "q8_0")
    alone, shared = (lab.simulate(estimate, workload, share_prefixes=share).times("ttft") for share in (False, True))
    assert shared.mean() < 0.97 * alone.mean()

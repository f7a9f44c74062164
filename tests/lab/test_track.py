"""The engine that readers build: its reference against outside oracles, and its checkers against wrong answers."""

import ast
import inspect
import re
from functools import partial

import numba
import numpy as np
import pytest
import torch

import workbench as wb
from tests.hf_models import hf_logits, save_random_model
from tests.solutions import exercises
from tests.support import tokens
from workbench.lab import mine
from workbench.lab.exercises import EXERCISES
from workbench.lab.exercises.judge import verdict
from workbench.lab.track.parts import STAGE_OF, STAGES, reference
from workbench.run.notebooks import find_lessons

CELLS = {name.removeprefix("build_"): cells for name, cells in exercises(find_lessons(["build"])).items()}

# (part, text in its solution, the slip that replaces it, what the checker must say)
SLIPS = [
    ("embed", "weights.embedding", "weights.output", "from the output matrix"),
    ("norm", ", axis=-1, keepdims=True", "", "all rows together"),
    ("norm", "np.sqrt(mean_square + eps)", "(np.sqrt(mean_square) + eps)", "under the square root"),
    ("norm", "return x /", "x /= np.sqrt(mean_square + eps)\n    return x * gain  #", "`x` was changed"),
    ("feed_forward", "gate * sigmoid * up", "sigmoid * up", "sigmoid alone"),
    ("feed_forward", "mine.matmul(x, layer.up)", "x @ layer.up.T", "did not go through mine.matmul"),
    ("logits", "weights.output)", "weights.embedding)", "Use weights.output"),
    ("softmax", " - scores.max(axis=-1, keepdims=True)", "", "overflowed"),
    ("forward_without_attention", "x = x + ", "x = ", "does not replace"),
    ("causal_mask", "<=", "<", "sees itself too"),
    ("causal_mask", "query_positions[:, None]", "np.arange(len(query_positions))[:, None]", "lacks its offset"),
    ("attend_head", " / q.shape[-1] ** 0.5", "", "root of the head's size"),
    ("attend_head", "-np.inf", "0", "Hide with -inf"),
    ("attention", "head // group", "head % k.shape[1]", "wrong KV head"),
    ("rope", "np.stack(pairs, axis=-1)", "np.concatenate(pairs, axis=-1)", "back to their places"),
    ("rope", "= positions[", "= -positions[", "the other way"),
    ("project", "q, k, v", "q, k, mine.rope(v, positions, weights.frequencies)", "Values are not turned"),
    ("forward", "mine.causal_mask(positions, positions)", "np.ones((len(tokens),) * 2, bool)", "mask is missing"),
    ("generate", "tokens[len(prompt) :]", "tokens", "only the new tokens"),
    ("generate", "tokens = list(prompt)", "tokens = prompt\n    prompt = list(prompt)", "`prompt` was changed"),
    ("KVCache", "        return self.keys[", "        self.length = stop\n        return self.keys[", "leave `length`"),
    ("KVCache", "self.keys[index, :stop]", "self.keys[index]", "should have the shape"),
    ("KVCache", "stop > self", "stop > 1 + self", "should be 'a ValueError'"),
    ("one_token", "np.array([cache.length])", "np.array([0])", "go on from cache.length"),
    ("one_token", "    cache.length += 1\n", "", "cache.length must grow"),
    ("KVCache", ", np.float32", "", "dtypes of keys and values"),
    ("one_token", ", bool)", ")", "`visible` as an array of bools"),
    (
        "naive_prefill",
        "prompt:\n        scores = mine.logits(weights, mine.one_token(weights, cache, token))",
        "prompt:\n        x = mine.one_token(weights, cache, token)\n    scores = mine.logits(weights, x)",
        "baseline",
    ),
    ("generate_cached", "mine.logits(weights, x).argmax()", "x.argmax()", "not its logits"),
    ("many_tokens", "np.arange(cache.length, stop)", "np.arange(len(tokens))", "go on from cache.length"),
    ("prefill_edit", "len(new) - 1", "len(new)", "`prompt` as a list of at least one token"),
    ("feed_forward", "layer.up)", "layer.up.T)", "transposes the matrix itself"),
    (
        "rope",
        "    pairs = [",
        "    a = a * np.cos(angles) - b * np.sin(angles)\n    pairs = [a, a * np.sin(angles) + b * np.cos(angles)]  #",
        "from the new a",
    ),
    ("naive_prefill", "scores[0]", "scores", "should have the shape (29,)"),
    ("generate_cached", "prefill(weights", "mine.naive_prefill(weights", "the `prefill` that it is given"),
    ("split_prefill", "token)\n", "token)\n        mine.logits(weights, x)\n", "2 rows got logits, where 1"),
    ("many_tokens", "causal_mask(positions,", "causal_mask(positions - cache.length,", "lacks its offset"),
    ("batched_prefill", "x[-1:])[0]", "x)[-1]", "2 rows got logits, where 1"),
    ("batched_prefill", "    for first", "    batch_size = 1\n    for first", "read the weights 2 times, where 1"),
    ("prefill_edit", "    cache.length = kept", "    kept = 0\n    cache.length = kept", "2 rows went through"),
    ("matmul_order", "fastmath=True", "", "Add fastmath=True"),
    ("matmul_order", "out[r, o] = total", "out[r, o] += total", "starts as garbage"),
    (
        "matmul_order",
        "o in range(w.shape[0]):\n        for r in range(x.shape[0])",
        "r in range(x.shape[0]):\n        for o in range(w.shape[0])",
        "fetches 256 rows of w from memory, where 32",
    ),
    ("matmul_threads", ", parallel=True", "", "runs on one thread"),
    (
        "matmul_threads",
        "numba.prange(w.shape[0]):\n        for r in range(",
        "range(w.shape[0]):\n        for r in numba.prange(",
        "decode has only one row",
    ),
    ("matmul_tiles", "range(0, x.shape[0], 2)", "range(0, x.shape[0] - 1, 2)", "odd last row"),
    ("matmul_tiles", "b0 += xb * w0", "b0 += x[s, i] * w[o, i]", "loads 1.00 numbers"),
    ("quantise", "np.rint(", "(", "Round first"),
    ("matmul_q8", "(x, integers, out)", "(x, integers.astype(np.float32), out)", "bytes of weights"),
    ("torch_norm", ".mean(", ".sum(", "Take their mean"),
    ("torch_rope", "torch.stack(pairs, dim=-1).flatten(-2)", "torch.cat(pairs, dim=-1)", "back to their places"),
    (
        "torch_attention",
        "    cells, kv",
        "    keys = keys[: positions[-1] + 9]\n    cells, kv",
        "Reads from the device",
    ),
    ("torch_attention", ", device=q.device", "", "without device="),
    ("torch_step", "values[index, positions] = v", "values[index, positions.tolist()] = v", "× tolist"),
    ("torch_generate", ".argmax(dim=-1)", ".argmax().item()", "Read once, at the very end"),
    (
        "torch_generate",
        "positions[rows])\n    return",
        "torch.tensor([position], device=device))\n    return",
        "copies from the host",
    ),
    ("count_before", "low = middle + 1", "low = middle", "does not seem to end"),
    ("serve", "list(requests)", "requests", "`requests` was changed"),
    ("add_cell", "    pool.index[seq].append(cell)\n", "", "pool.index should be"),
    ("count_before", "< position", "<= position", "itself is not before it"),
    ("count_before", "    low = 0", "    return sum(pool.positions[c] < position for c in cells)", "That is a scan"),
    ("previous_tokens", "return found", "return found[::-1]", "oldest comes first"),
    ("fork", "= shared", "= pool.index[source] if shared == pool.index[source] else shared", "share one list"),
    ("remove", "pool.owners[cell].remove(seq)", "pool.owners[cell].clear()", "its last owner"),
    ("pool_step", "positions[rows]", "np.arange(rows.sum())", "lacks its offset"),
    ("plan", "not request.output", "0", "Decoding requests go first"),
    ("run_plan", "if not request.pending", "if rows", "output of request 0 should be []"),
    ("serve", "            mine.remove(pool, request.seq, 0, request.fed)\n", "", "free cells at the end"),
    ("serve", "while waiting and", "while not running and waiting and", "one request at a time"),
]


def judged(source):
    verdicts = []
    namespace = {"__name__": "reader", "np": np, "numba": numba, "torch": torch, "wb": wb, "mine": mine}
    exec(source, namespace | {"check": lambda name, answer: verdicts.append(verdict(EXERCISES[name], answer))})
    return verdicts[0]


def without_annotations(source):
    (node, *_) = ast.parse(re.sub(r"running: .*? =", "running =", source)).body
    for inner in ast.walk(node):
        for field in {"annotation", "returns"} & set(inner._fields):
            setattr(inner, field, None)
    return ast.unparse(node)


@pytest.mark.parametrize("part", STAGE_OF)
def test_a_blank_is_unsolved_and_the_folded_solution_is_the_reference_and_passes(part):
    blank, solution = CELLS[part]
    own = getattr(reference(part), "py_func", reference(part))
    assert without_annotations(solution) == without_annotations(inspect.getsource(own))
    assert judged(blank)[0] == "unsolved"
    assert judged(solution) == ("passed", "Correct.")


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_asks_for_15_to_60_lines_and_has_three_slips(stage):
    lines = [line for part in STAGES[stage] for line in without_annotations(CELLS[part][1]).splitlines() if line]
    assert 15 <= len(lines) <= 60
    assert sum(part in STAGES[stage] for part, *_ in SLIPS) >= 3


@pytest.mark.parametrize(("part", "right", "slip", "explanation"), SLIPS, ids=[slip[0] for slip in SLIPS])
def test_a_slip_fails_and_is_named(part, right, slip, explanation):
    assert right in CELLS[part][1]
    status, message = judged(CELLS[part][1].replace(right, slip))
    assert status == "failed" and explanation in message, message


@pytest.mark.parametrize("ending", [".cpu().tolist()", ".cpu().numpy().tolist()", ".to('cpu')[:].tolist()"])
def test_what_has_come_to_the_host_is_not_read_a_second_time(ending):
    assert judged(CELLS["torch_generate"][1].replace(".tolist()", ending))[0] == "passed"


def test_the_other_pairing_is_named_with_the_smallest_input_and_the_first_difference():
    def rope(x, positions, frequencies):
        a, b = np.split(x, 2, axis=-1)
        angles = positions[:, None, None] * frequencies
        return np.concatenate([a * np.cos(angles) - b * np.sin(angles), a * np.sin(angles) + b * np.cos(angles)], -1)

    status, message = verdict(EXERCISES["build_rope"], rope)
    assert (
        status == "failed" and "first difference is at row 0, head 0, column 0" in message and "Hugging Face" in message
    )
    assert mine.failing["x"].shape == (1, 1, 4)  # with one pair, the two pairings agree
    assert np.array_equal(mine.expected, reference("rope")(**mine.failing))


@pytest.mark.parametrize("part", STAGE_OF)
def test_handing_in_the_reference_does_not_pass(part):
    status, message = verdict(EXERCISES[f"build_{part}"], reference(part))
    assert status == "failed" and "calls the reference's" in message


@pytest.mark.parametrize(
    ("part", "answer", "explanation"),
    [
        ("norm", wb.Reference.norm, "the workbench's own"),
        ("softmax", lambda scores: wb.Reference.softmax(scores), "the workbench's own"),
        ("generate", lambda *arguments: mine.generate_cached(*arguments, mine.naive_prefill), "come before it"),
        ("embed", lambda *_: [len("") for _ in iter(int, 1)], "does not seem to end"),
    ],
)
def test_an_answer_must_do_the_work_itself_and_end(part, answer, explanation):
    status, message = verdict(EXERCISES[f"build_{part}"], answer)
    assert status == "failed" and explanation in message


@pytest.mark.parametrize("tied", [False, True])
def test_every_stage_of_the_reference_agrees_with_transformers(tmp_path, tied):
    oracle = save_random_model(tmp_path, tie_word_embeddings=tied, vocab_size=524)
    weights = mine.read_weights(wb.load(tmp_path, "f32"))
    prompt = tokens(11)
    text = list(prompt)
    for _ in range(6):
        text.append(int(hf_logits(oracle, text)[-1].argmax()))
    expected = hf_logits(oracle, text)
    assert np.abs(mine.forward(weights, text) - expected).max() < 1e-3
    assert np.abs(mine.forward(weights.with_matrices(mine.quantise), text) - expected).max() < 0.05 * np.ptp(expected)

    queue = [mine.Request(0, prompt, 6), mine.Request(1, tokens(5, seed=1), 9), mine.Request(2, prompt, 6)]
    mine.serve(weights, mine.Pool(weights.config, 32), queue, 4)
    prefills = [mine.naive_prefill, mine.split_prefill, partial(mine.batched_prefill, batch_size=4)]
    written = [mine.generate_cached(weights, prompt, 6, prefill) for prefill in prefills]
    written += [mine.generate(weights, prompt, 6), mine.torch_generate(weights.on("cpu"), prompt, 6, 4)]
    assert [*written, queue[0].output, queue[2].output] == [text[11:]] * 7


def test_the_references_pool_agrees_with_a_scan_of_the_engines_cells(model):
    random = np.random.default_rng(0)
    pool = mine.Pool(model.config, 400)
    cells = wb.Cells(400, "scan")
    for token in range(400):
        seq, other, start, span = random.integers([3, 3, 30, 9]).tolist()
        if token % 23 == 0 and seq != other:
            mine.remove(pool, other, 0, 10**6)
            mine.fork(pool, seq, other, start)
            cells.seq_rm(other)
            cells.seq_cp(seq, other, 0, start)
        elif token % 7 == 0:
            mine.remove(pool, seq, start, start + span)
            cells.seq_rm(seq, start, start + span)
        else:
            position = max(cells.positions[cells.of(seq)], default=-1) + 1 + span // 7
            mine.add_cell(pool, seq, position, token)
            cells.add(seq, position, token)
        assert mine.previous_tokens(pool, other, start, 3) == cells.prev_tokens(other, start, 3)
        assert len(pool.free) == cells.free


def test_a_model_with_more_than_the_track_builds_is_refused(tmp_path):
    save_random_model(tmp_path, "qwen2")
    with pytest.raises(wb.WorkbenchError, match=r"plain Llama models.*biases"):
        mine.read_weights(wb.load(tmp_path))

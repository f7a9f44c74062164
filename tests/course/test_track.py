"""The engine that readers build: its reference against outside oracles, and its checkers against wrong answers."""

import ast
import bisect
import inspect
import re
from dataclasses import replace
from functools import partial

import numba
import numpy as np
import pytest
import torch

import workbench as wb
from tests.solutions import exercises
from tests.support import rewrite, tokens
from workbench.course.exercises import EXERCISES
from workbench.course.exercises.judge import verdict
from workbench.course.lessons import find_lessons
from workbench.course.track.checkers import CHECKERS
from workbench.course.track.checkers.compare import Checker
from workbench.course.track.parts import STAGE_OF, reference
from workbench.lab import mine

CELLS = {name.removeprefix("build_"): cells for name, cells in exercises(find_lessons(["build"])).items()}

# (part, text in its solution, the slip that replaces it, what the checker must say, and perhaps a second replacement)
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
        "fetches 60 rows of w from memory, where 12",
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
    # Wrong only for some inputs.
    ("norm", "+ eps)", "+ max(eps, 1e-4))", "first difference"),
    ("causal_mask", "key_positions[None, :]", "np.sort(key_positions)[None, :]", "first difference"),
    ("attention", "    heads =", "    visible = np.tri(len(q), len(k), len(k) - len(q), bool)\n    heads =", "row 0"),
    ("project", "    shape =", "    positions = positions[0] + np.arange(len(x))\n    shape =", "first difference"),
    ("generate", "argmax()))", "argmax()))\n        if tokens[-1] == 0: break", "The result should be"),
    (
        "KVCache",
        "config.layers, context, config.kv_heads",
        "config.kv_heads, context, config.layers",
        "could not broadcast",
    ),
    ("one_token", "(1, cache.length + 1)", "(1, 1)", "`visible` as (rows, cells), here (1, 2)"),
    (
        "generate_cached",
        "prefill(weights, cache, prompt)",
        "mine.logits(weights, [mine.one_token(weights, cache, token) for token in prompt][-1])",
        "never calls the `prefill`",
    ),
    ("prefill_edit", "new[kept:], batch_size", "new[kept:], 2", "read the weights"),
    ("matmul_order", "range(w.shape[0])", "range(w.shape[0] // 4 * 4)", "must be set"),
    (
        "matmul_threads",
        "    for o in",
        "    sums = np.zeros(len(x))\n    for o in",
        "one place of the array `sums`",
        "out[r, o] = total",
        "sums[r] = total\n            out[r, o] = sums[r]",
    ),
    (
        "torch_attention",
        "positions[:, None]",
        "(positions[:1] + torch.arange(rows, device=q.device))[:, None]",
        "row 1",
    ),
    ("torch_attention", "device=q.device", "device='cpu'", 'the device "cpu"'),
    ("torch_attention", "device=q.device", "device=torch.device('cpu')", 'the device "cpu"'),
    ("torch_attention", "torch.arange(cells, device=q.device)", "torch.from_numpy(np.arange(cells))", "from NumPy"),
    ("torch_generate", "tokens[len(prompt) :].tolist()", "list(tokens[len(prompt) :])", "a list of ints"),
    (
        "torch_generate",
        "tokens[rows], positions[rows])\n    for",
        "prompt[rows], positions[rows])\n    for",
        "a tensor",
    ),
    ("previous_tokens", "position - n", "position - 2", "It must be `n`"),
    ("previous_tokens", "if count else -1", "or -1 if count else -1", "The result should be"),
    ("fork", "pool.owners[cell].add(target)", "pool.owners[cell] = {source, target}", "pool.owners"),
    ("remove", "pool.owners[cell].remove(seq)", "pool.owners[cell].discard(0)", "pool.owners"),
    ("pool_step", "in set(seqs)", "in range(len(set(seqs)))", "seqs = array([1])"),
    ("pool_step", "seqs, positions, tokens", "seqs, positions, positions", "tokens of sequence 0"),
    ("plan", "not request.output)", "(not request.output, request.seq))", "The plan"),
    ("run_plan", "[request.seq] * rows", "[chosen.index((request, rows))] * rows", "in the pool"),
    (
        "serve",
        "while waiting and sum(len(r.prompt) + r.count for r in [*running, waiting[0]]) <= pool.size:",
        "for one in list(waiting):\n          if sum(len(r.prompt) + r.count for r in [*running, one]) <= pool.size:",
        "went past one that did not fit",
        "waiting.pop(0)",
        "waiting.pop(waiting.index(one))",
    ),
    ("serve", "list(requests)", "sorted(requests, key=lambda request: request.seq)", "list of plans"),
    ("serve", "while waiting and", "if waiting and", "Admit as many as fit"),
    ("serve", "<= pool.size", "< pool.size", "exactly fits too"),
    ("serve", "len(r.prompt) + r.count for", "len(r.prompt) for", "They reserve 8 cells, and the pool has 6"),
    (
        "pool_step",
        "        q, k, v =",
        "        mine.add_cell(pool, 9, 0, 0)\n" * 12 + "        q, k, v =",
        "ran out of cells",
    ),
    # The message must not be advice that the code follows already, or an error of the checker's own.
    (
        "serve",
        "[r for r in running if len(r.output) == r.count]",
        "(r for r in running if r.output[r.count - 1 :])",
        "ran on after",
    ),
    ("KVCache", "raise ValueError", "raise IndexError", "raise ValueError, and not IndexError"),
    ("run_plan", "if ready:", "if True:", "calls mine.logits with no rows. Skip"),
    ("plan", "(request, rows))", "(request.seq, rows))", "Give the request itself"),
    ("plan", "(request, rows))", "(rows, request))", "The request comes first"),
    ("plan", "    return chosen", "    running.clear()\n    return chosen", "taken out of the list `running`"),
    ("serve", "return plans", "return plans[-1]", "Each entry of the result should be a plan"),
    ("serve", "return plans", "return None", "the list of all the plans"),
    ("pool_step", "[pool.positions[c] for c in cells]", "cells", "positions with cell numbers"),
    (
        "pool_step",
        "positions[rows], np.array([pool.positions[c] for c in cells])",
        "np.array(new)[rows], np.array(cells)",
        "no order",
    ),
    ("pool_step", "[pool.positions[c] for c in cells]", "range(len(cells))", "positions can have gaps"),
    ("pool_step", "pool.values[index, new]", "pool.values[0, new]", "not written first"),
    ("add_cell", "pool.index[seq].append(cell)", "pool.index[seq] = cell", "pool.index should stay"),
    ("add_cell", "pool.owners[cell].add(seq)", "pool.owners[cell] = [seq]", "a set for each cell"),
    ("KVCache", "self.keys = ", "self.k = ", "`keys` is missing"),
    ("KVCache", "return self.keys[index, :stop], ", "return ", "should return the layer's keys and values"),
    ("generate", "tokens[len(prompt) :]", "np.array(tokens[len(prompt) :])", "a list of ints"),
    ("generate", "for _ in range(count)", "while count", "does not seem to end"),
    ("feed_forward", "layer.up)", "layer.up.copy())", "given a copy of a matrix"),
    (
        "logits",
        "mine.norm(",
        "norm(",
        "still blank",
        "def logits",
        "def norm(*_): raise NotImplementedError\ndef logits",
    ),
    ("logits", ", weights.config.norm_eps", "", "The call is mine.norm(x, gain, eps)"),
    ("quantise", "np.int8), scales", "np.int8), list(scales)", "scales should be an array"),
    ("matmul_q8", "len(integers)), np.float32", "len(integers)), np.int8", "dtype np.float32"),
]
# (part, text in its solution, another right way to write it)
VARIANTS = [
    ("generate", "int(mine.forward(weights, tokens)[-1].argmax())", "mine.forward(weights, tokens)[-1].argmax()"),
    ("attend_head", "-np.inf", "-1e30"),
    ("torch_generate", "tokens[len(prompt) :].tolist()", "[int(token) for token in tokens[len(prompt) :].cpu()]"),
    ("generate_cached", "len(prompt) + count", "len(prompt) + count - 1"),
    ("quantise", "w / np.where(scales == 0, 1, scales)[:, None]", "w * (1 / np.maximum(scales, 1e-30))[:, None]"),
    (
        "torch_attention",
        "shares = scores.masked_fill(~visible, -torch.inf)",
        "shares = torch.where(visible, scores, -1e30)",
    ),
    ("torch_attention", "torch.arange(cells, device=q.device)", "torch.cumsum(keys.new_ones(cells), 0) - 1"),
    ("torch_generate", "torch.tensor(prompt + [0] * count,", "torch.as_tensor(prompt + [0] * count,"),
    *(
        ("torch_generate", ".tolist()", end)
        for end in (".cpu().tolist()", ".cpu().numpy().tolist()", ".to('cpu')[:].tolist()")
    ),
    ("count_before", "    low = 0", "    return bisect.bisect_left(cells, position, key=lambda c: pool.positions[c])"),
    (
        "remove",
        "del pool.index[seq][span]",
        "pool.index[seq] = pool.index[seq][: span.start] + pool.index[seq][span.stop :]",
    ),
    (
        "plan",
        "    for request in sorted(running, key=",
        "    running.sort(key=lambda r: not r.output)\n    for request in sorted(running, key=",
    ),
    ("serve", "0, request.fed", "0, pool.size"),
]


def judged(source):
    verdicts = []
    namespace = {
        "__name__": "reader",
        "bisect": bisect,
        "np": np,
        "numba": numba,
        "torch": torch,
        "wb": wb,
        "mine": mine,
    }
    exec(source, namespace | {"check": lambda name, answer: verdicts.append(verdict(EXERCISES[name], answer))})
    return verdicts[0]


def edited(part, text, replacement):
    assert text in CELLS[part][1]
    return CELLS[part][1].replace(text, replacement)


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


@pytest.mark.parametrize("row", SLIPS, ids=[row[0] for row in SLIPS])
def test_a_slip_fails_and_is_named(row):
    part, right, slip, explanation, *second = row
    status, message = judged(edited(part, right, slip).replace(*second or ("", "")))
    assert status == "failed" and explanation in message, message
    assert "does not have the form" not in message


@pytest.mark.parametrize(("part", "text", "other"), VARIANTS, ids=[row[0] for row in VARIANTS])
def test_another_right_answer_passes(part, text, other):
    assert judged(edited(part, text, other)) == ("passed", "Correct.")


@pytest.mark.parametrize("part", [part for part in STAGE_OF if isinstance(CHECKERS[part], Checker)])
def test_no_number_is_the_same_in_all_cases(part):
    """An answer could ignore such an argument."""
    cases = list(CHECKERS[part].cases())
    for name, value in cases[0].items():
        assert not isinstance(value, int | float) or len({case[name] for case in cases}) > 1, name


@pytest.mark.parametrize("result", [0, "text", [], [[0]], (0, 0), {0: 0}, np.zeros(0), np.array(["a"]), ...], ids=repr)
def test_a_result_of_any_form_is_described_without_an_error_of_the_checkers(result):
    for part in (part for part in STAGE_OF if isinstance(CHECKERS[part], Checker) and STAGE_OF[part] < 7):
        status, message = verdict(replace(CHECKERS[part], slips={}), lambda *_: result)
        assert status == "failed" and "Error" not in message, (part, message)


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


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_every_stage_of_the_reference_agrees_with_transformers(tmp_path, tied):
    from tests.hf_models import hf_logits, save_random_model  # transformers is slow to import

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


def test_a_model_with_more_than_the_track_builds_is_refused(odd_file, tmp_path):
    biased = rewrite(
        odd_file, tmp_path / "biased.gguf", tensors={f"blk.{i}.attn_q.bias": np.ones(144, np.float32) for i in (0, 1)}
    )
    with pytest.raises(wb.WorkbenchError, match=r"plain Llama models.*biases"):
        mine.read_weights(wb.load(biased))

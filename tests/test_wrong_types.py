"""An argument of the wrong type gets a WorkbenchError: it is neither accepted, nor does it crash further in.

Each case is a right call, with every argument named. The test replaces one argument at a time.
"""

import ast
import inspect

import numpy as np
import pytest

import workbench as wb
from workbench import lab

CALLS = [
    "wb.Engine(model=model, backend='numba', context=32, threads=1, lookup='index', kv_type='f16', replay=True)",
    "wb.Engine(model=model, backend='torch', context=32, device='cpu', cuda_graphs=False)",
    "engine.prefill(tokens=[1, 2], mode='split', batch_size=2, seq=0, greedy=False)",
    "engine.decode(token=1, seq=0, greedy=False)",
    "engine.step(step=step)",
    "engine.step(wb.Step(tokens=[1], positions=[9], seqs=[0], want_logits=[True], greedy=False))",
    "engine.length(seq=0)",
    "engine.generate(prompt=[1], max_tokens=2, temperature=0.5, top_k=2, top_p=0.5, seed=1, mode='split')",
    "engine.generate([1], 2, batch_size=2, seq=0, reuse=True, keep=1, draft='lookup', guesses=2)",
    "wb.Generation(engine=engine, prompt=[1], params=wb.SamplingParams(2))",
    "engine.inspect(prompt=[1, 2])",
    "wb.perplexity(engine=engine, ids=[1, 2, 3, 4], chunk=4)",
    "wb.Reference(attention=wb.Reference.attention)",
    "wb.Cells(size=8, lookup='scan')",
    "engine.cache.add(seq=1, pos=0, token=1)",
    "engine.cache.of(seq=0)",
    "engine.cache.roll_over(seq=0, keep=1)",
    "engine.cache.seq_rm(seq=0, p0=0, p1=1)",
    "engine.cache.seq_cp(src=0, dst=1, p0=0, p1=1)",
    "engine.cache.seq_keep(seq=0)",
    "engine.cache.seq_add(seq=0, p0=0, p1=-1, delta=1)",
    "engine.cache.prev_tokens(seq=0, pos=2, n=1)",
    "lab.measure(arms={'a': work}, repeats=1, amount=2, unit='ms', metric='time', before=work)",
    "lab.measure([lab.Arm(name='a', run=work, amount=1, unit='ms', conditions={}, before=work)], 1)",
    "lab.measure([lab.Arm('a', work, warm_up=work, warm_up_share=0.5)], 1)",
    "lab.measure([lab.prefill_arm(engine=engine, prompt=[1, 2], mode='split', batch_size=2, name='a')], 1)",
    "lab.measure([lab.decode_arm(engine=engine, prompt=[1, 2], tokens=2, name='a')], 1)",
    "lab.measure([lab.engine_arm(engine=engine, name='a', run=work, amount=1, unit='ms', before=work)], 1)",
    "lab.lookup_arm(depth=8, lookup='scan')",
    "lab.conditions(engine=engine)",
    "lab.GraphWatch(engine=engine)",
    "lab.take_turns(trials=[work], repeats=1)",
    "lab.LoadWatch(threads=1).disturbed()",
    "lab.Prompt(model=model, file='').take(count=2)",
    "lab.shipped_prompt(name='short')",
    "lab.fill(engine=engine, count=2, random=random, seq=0)",
    "lab.divergence(engine=engine, base=engine, ids=[1, 2, 3])",
    "lab.backend_for(device='cpu')",
    "lab.bucket(size=3)",
    "lab.same_answer(engine=engine, prompt=[1], first=[2], second=[2])",
    "lab.count_launches(work=work)",
    "lab.eager_and_graphs(model=model, context=32, threads=1, device='cpu')",
    "lab.place(engine=engine)",
    "lab.published(name='soak')",
    "lab.recorded_on_gpus(experiment='modes', file='')",
]


def wrong_values(right):
    """Nothing takes a bare object. The others are what a text box or a slip of the hand gives."""
    yield object()
    if isinstance(right, bool | int | float | list):
        yield from ("False", {"a": 1}) if not isinstance(right, list) else (1.5, [object()])
    elif isinstance(right, str):
        yield from (3, ["a"])
    else:
        yield from ("text", 3)


@pytest.fixture
def names(model):
    engine = wb.Engine(model, context=32, threads=1)
    given = {"wb": wb, "lab": lab, "model": model, "engine": engine, "work": lambda: sum(range(1000))}
    return given | {"step": wb.Step([1], [9], [0], [True]), "random": np.random.default_rng(0)}


def evaluate(tree, names):
    names["engine"].reset()
    names["engine"].prefill([1, 2, 3])
    result = eval(compile(ast.fix_missing_locations(tree), "<call>", "eval"), names)
    return list(result) if inspect.isgenerator(result) else result


@pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU")
@pytest.mark.parametrize("call", CALLS)
def test_each_argument_is_checked(call, names):
    tree = ast.parse(call, mode="eval")
    evaluate(tree, names)
    faults = []
    for argument in [node for node in ast.walk(tree) if isinstance(node, ast.keyword)]:
        right = argument.value
        for names["wrong"] in wrong_values(evaluate(ast.Expression(right), names)):
            argument.value = ast.Name("wrong", ast.Load())
            try:
                evaluate(tree, names)
                faults.append(f"{argument.arg}={names['wrong']!r} is accepted")
            except wb.WorkbenchError:
                pass
            except Exception as error:
                faults.append(f"{argument.arg}={names['wrong']!r} gives {error!r:.80}")
        argument.value = right
    assert not faults, "\n".join(faults)

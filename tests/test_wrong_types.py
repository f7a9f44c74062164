"""An argument of the wrong type gets a WorkbenchError: it is neither accepted, nor does it crash further in.

Each case is a right call, with every argument named. The test replaces one argument at a time.
"""

import ast
import inspect
from functools import partial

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
    "engine.generate([1], 2, min_p=0.1, repetition_penalty=1.1, presence_penalty=1, frequency_penalty=1, logprobs=1)",
    "engine.generate([1], 2, stop=['a'], logits_processors=[], regex='a+')",
    "engine.generate([1], 2, json_schema={})",
    "wb.Engine(model, context=32, max_model_len=16, overrides={})",
    "engine.restore(data=engine.export(seq=0), seq=1)",
    "engine.refill(seq=0)",
    "wb.Scheduler(engine.resized(32), admission=list).submit([1], priority=1, max_tokens=2)",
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
    "wb.Scheduler(engine=engine.resized(32), policy='chunked', budget=4, share_prefixes=True, preempt=False)",
    "wb.Scheduler(engine.resized(32)).submit(prompt=[1], max_tokens=2, arrival=0.0, answer_tokens=1, seed=1)",
    "lab.play(engine=engine, arrivals=[lab.Arrival(second=0, prompt=[1], max_tokens=1)], policy='chunked', budget=4)",
    "lab.Workload.random(requests=2, rate=1, prompt_tokens=2, answer_tokens=2, burstiness=1, prefixes=1, seed=0)",
    "workload.first(requests=1).scaled(length=1, time=1).asking(max_tokens=2).prompts(vocab_size=9)",
    "lab.Targets(ttft=1, tpot=1, latency=1, share=0.5)",
    "lab.serve(engine=engine, workload=workload, policy='chunked', budget=4, share_prefixes=True, preempt=True)",
    "lab.simulate(steps=steps, workload=workload, policy='chunked', budget=4, cells=32, share_prefixes=True)",
    "lab.simulate(steps, workload, preempt=True, machines=2, decode_machines=1, link=1)",
    "lab.load_rows(reports=[lab.simulate(steps, workload)], targets=lab.Targets(1), arm='a')",
    "lab.capacity(reports=[lab.simulate(steps, workload)], targets=lab.Targets(1))",
    "lab.sweep_rates(serve=serve, workload=workload, targets=lab.Targets(1), seconds=0, requests=2)",
    "wb.Device(memory_gb=8, bandwidth_gb_s=100, tflops=10, kind='apple', title='mine')",
    "wb.estimate(model='tiny', device='m4', weight_type='f16', kv_type='f16', context=8, concurrency=1)",
    "steps.seconds(rows=1, depth=0, sequences=1) + steps.prefill_seconds(tokens=2, batch_size=2, depth=0)",
    "steps.seconds_of(shares=[(1, 0, 1)])",
    "lab.Cost.of(model=model)",
    "lab.Cost.of_shape(config=model.config, bytes_per_weight=2).layer_bytes_for(rows=1)",
    "lab.predicted_seconds(config=model.config, weight_type='f16', rows=1, depth=0, roofs=lab.Roofs(1, 1, 1))",
    "lab.profile_step(engine=engine, rows=1)",
    "lab.matmul_ladder(rows=1, outputs=64, inputs=64, threads=1, seed=0)",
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
    steps = wb.estimate(model, "m4", context=32).steps
    given |= {"steps": steps, "workload": lab.Workload.random(2, 1, 2, 2), "serve": partial(lab.simulate, steps)}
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
        for wrong in wrong_values(evaluate(ast.Expression(right), names)):
            names["wrong"] = wrong
            argument.value = ast.Name("wrong", ast.Load())
            try:
                evaluate(tree, names)
                faults.append(f"{argument.arg}={wrong!r} is accepted")
            except wb.WorkbenchError:
                pass
            except Exception as error:
                faults.append(f"{argument.arg}={wrong!r} gives {error!r:.80}")
        argument.value = right
    assert not faults, "\n".join(faults)

"""A request goes on in another scheduler, with the keys and values that the first one computed."""

import pytest

import workbench as wb
from tests.support import tokens
from tests.tiny_models import TINY, tiny_model


@pytest.mark.parametrize("steps", [1, 3, 6], ids=["in prefill", "at its first token", "later"])
@pytest.mark.parametrize("name", TINY)
def test_nothing_is_computed_twice_and_the_answer_is_the_same(name, steps):
    model = tiny_model(name)
    options = {"temperature": 1.0, "seed": 2, "logprobs": 1, "regex": "[a-z]{99}"}
    first, second = (wb.Scheduler(wb.Engine(model, context=60), budget=10, share_prefixes=True) for _ in range(2))
    request = first.submit(tokens(30), 12, **options)
    for _ in range(steps):
        first.step()
    computed = request.computed
    resumed = second.submit(tokens(30), 12, handover=first.hand_over(request), **options)
    rows = 0
    while second.busy:
        rows += second.step()[0][1]
    alone = wb.Generation(wb.Engine(model), tokens(30), resumed.params)
    assert (resumed.tokens, resumed.text, resumed.logprobs) == (list(alone), alone.text, alone.logprobs)
    assert rows == 30 + 11 - computed and not second.engine.cache.recomputed and not first.busy


def test_a_handover_of_another_request_is_refused(model):
    first, second = (wb.Scheduler(wb.Engine(model, context=60)) for _ in range(2))
    request = first.submit(tokens(9), 5, answer_tokens=5)
    with pytest.raises(wb.WorkbenchError, match="running"):
        first.hand_over(request)
    first.step()
    handover = first.hand_over(request)
    for prompt, most in [(tokens(9, 1), 5), (tokens(9), 1)]:
        with pytest.raises(wb.WorkbenchError, match="another request"):
            second.submit(prompt, most, handover=handover)
    assert not second.busy

"""The examples whose actors feed a recurrent learner and a queue. No test waits for a score to be reached."""

import numpy as np
import pytest

from tests.examples.test_examples import run, updates  # noqa: F401

pytestmark = pytest.mark.slow


def test_r2d2_replays_the_states_that_its_actors_had(run):  # noqa: F811
    found, out = run("r2d2_recall", "--updates", 3)
    buffer, acted, stride = found["buffer"], found["target"], found["STRIDE"]  # still the first weights
    assert "answers were right" in out and updates(found["optimizer"]) == 3
    for ids in buffer.episodes()[:20]:
        rows = buffer.get(ids).to_torch()
        hidden = rows.obs.new_zeros(1, found["HIDDEN"])
        for t in range(len(ids)):
            assert rows.extras["_hidden"][t] == (t % stride == 0)
            assert t % stride or rows.extras["hidden"][t].allclose(hidden[0], atol=1e-5)
            hidden = acted.step(rows.obs[t, None], hidden)
    assert (buffer.get(buffer.ids(), fields=["priority"]).priority != 1).all()


def test_v_trace_is_the_papers_sum(run):  # noqa: F811
    found, out = run("impala_cartpole", "--updates", 5)
    assert "after 1600 steps" in out and updates(found["optimizer"]) == 5 and min(found["lags"]) >= 0
    unrolls = found["unrolls"].to_torch()
    ratio, value, next_value = (2 * unrolls.reward.clone().uniform_() for _ in range(3))
    target, _ = found["v_trace"](unrolls, ratio, value, next_value)
    errors, expected = (unrolls.reward + unrolls.discount * next_value - value).numpy(), value.numpy().copy()
    for row, start in np.ndindex(expected.shape):
        share = 1.0
        for t in range(start, found["LENGTH"]):
            if t > start and unrolls.first[row, t]:
                break
            share *= min(1.0, float(ratio[row, t]))
            expected[row, start] += share * errors[row, t]
            share *= 0.99
    np.testing.assert_allclose(target, expected, atol=1e-4)

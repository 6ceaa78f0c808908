"""The actors' benchmark runs, briefly. Its times are not judged."""

import pytest

from vecenv.bench import actors
from vecenv.bench.measure import Plan


@pytest.mark.slow
def test_actors_are_compared_with_the_limit_and_a_plain_loop():
    result = actors.run(Plan(0.05, 1), ["cartpole64"])
    ours, background, limit, loop, _ = result["workloads"]["cartpole64"]["runners"]
    assert (ours["name"], limit["name"], loop["name"]) == ("vecenv Actors", "limit", "Gymnasium SyncVectorEnv")
    assert ours["of_limit"] == ours["steps_per_second"] / limit["steps_per_second"] and ours["parent_share"] > 0
    assert result["weights"]["bytes"] == 10**7 and result["weights"]["copies"] > 0
    assert background["steps_per_second"] > 0
    text = actors.render(result)
    assert f"| `collect`: of the limit | {ours['of_limit']:.0%} (" in text and "set_weights of 10 MB" in text

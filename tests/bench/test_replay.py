"""The replay benchmark runs, on small buffers. Its times are not judged."""

import json

import pytest

from vecenv.bench import replay
from vecenv.bench.measure import Plan, Timings


@pytest.mark.slow
def test_every_contender_is_measured():
    pytest.importorskip("stable_baselines3")
    result = json.loads(json.dumps(replay.run(Plan(0.001, 1), rows=3200, atari_rows=200)))
    missing = {name for name in replay.PEERS if f"{name} (not installed)" in result["skipped"]}
    assert "SB3" not in missing
    uniform = result["operations"]["uniform sample"]
    assert set(uniform["us"]) == {"vecenv", *replay.PEERS} - missing
    assert (
        uniform["ratio"] == min(us for name, us in uniform["us"].items() if name != "vecenv") / uniform["us"]["vecenv"]
    )
    assert [each["rows"] for each in result["scaling"]] == [320, 3200, 32000]
    sizes = result["atari"]["bytes_per_step"]
    assert sizes["vecenv, compressed"] < 84 * 84 < sizes["vecenv"] < sizes["SB3"] / 7
    stacks = result["agents"]["bytes_per_step"]
    assert len(stacks) == 2 and all(1 < size / (3 * 84 * 84) < 1.1 for size in stacks.values())
    assert list(result["agents"]["hindsight"]) == ["vecenv", "SB3"] and len(result["agents"]["timesteps"]) == 2
    assert all(name in replay.render(result) for name in (*result["operations"], *sizes, *stacks))


def test_a_speed_up_is_the_peers_time_over_ours_with_its_interval():
    times = Timings({"ours": [2.0, 2.0, 2.0], "steady": [6.0, 6.0, 6.0], "noisy": [1.0, 4.0, 8.0]})
    assert times == {"ours": 2, "steady": 6, "noisy": 4}
    assert times.speed_ups() == {"steady": "3.00x (3.00-3.00)", "noisy": "2.00x (0.50-4.00)"}

"""The replay benchmark runs, on small buffers. Its times are not judged."""

import json

import pytest

from vecenv.bench import replay
from vecenv.bench.measure import Plan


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

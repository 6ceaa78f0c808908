"""The SB3 benchmark runs, at a small size. Its times are not judged."""

import numpy as np
import pytest

from vecenv.bench import sb3
from vecenv.bench.measure import Plan


@pytest.mark.slow
def test_the_benchmark_runs(monkeypatch):
    for name, small in {"ENVS": ("CartPole-v1",), "_NUM_ENVS": 2, "_ROLLOUT": 16, "_REPLAY_STEPS": 256}.items():
        monkeypatch.setattr(sb3, name, small)
    result = sb3.run(Plan(0.0, 1))
    speeds, ratios = (result["training"][0][key] for key in ("steps_per_second", "ratios"))
    assert ratios["DummyVecEnv"] == speeds["vecenv"] / speeds["DummyVecEnv"]
    sizes = result["replay"]["bytes_per_step"]
    assert sizes["SB3"] > 2 * 4 * 84 * 84 > 6 * sizes["vecenv, frame_stack=4"]
    assert f"{np.round(speeds['SubprocVecEnv']):,.0f}" in sb3.render(result)

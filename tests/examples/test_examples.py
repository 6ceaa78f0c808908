"""Each example runs briefly, as a user would run it."""

import re
import subprocess
import sys

import pytest

import vecenv
from tests.support import ROOT


def run(folder, example, *flags):
    command = [sys.executable, str(ROOT / "examples" / f"{example}.py"), "--out", "curve.png", *map(str, flags)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG") and "100%" in done.stderr
    return done.stdout


@pytest.mark.parametrize(("example", "low", "high"), [("dqn_cartpole", 8, 500), ("ppo_pendulum", -2000, -500)])
def test_a_learning_example_runs(example, low, high, tmp_path):
    mean, steps = re.search(r"mean return (\S+) after (\d+) steps", run(tmp_path, example, "--steps", 2000)).groups()
    assert low <= float(mean) <= high and 2000 <= int(steps) <= 3200


def test_the_atari_recipe_resumes_and_reports_true_scores(tmp_path):
    flags = ("--num-envs", 1, "--warm-up", 960, "--capacity", 2000)
    first = run(tmp_path, "atari_recipe", "--steps", 1000, *flags)
    second = run(tmp_path, "atari_recipe", "--steps", 1016, *flags)
    assert "resumed" not in first and "resumed at step 1000 with 1000 steps of replay" in second
    assert "after 1016 steps and 7 updates" in second
    buffer = vecenv.ReplayBuffer.load(tmp_path / "atari_checkpoint" / "replay.npz")
    # Every hit scores at least 5, and is stored as 1.
    rewards = buffer.get(buffer.ids()).reward
    assert len(buffer) == 1016 and rewards.max() == 1
    assert float(re.search(r"mean score (\S+)", second)[1]) > rewards.sum()

"""Each example runs briefly, as a user would run it."""

import re
import subprocess
import sys

import pytest

import vecenv
from tests.support import ROOT

pytestmark = pytest.mark.slow


def run(folder, example, *flags):
    command = [sys.executable, str(ROOT / "examples" / f"{example}.py"), "--out", "curve.png", *map(str, flags)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG") and "100%" in done.stderr
    return done.stdout


# In these steps DQN reaches 230 to 310, by seed, and PPO about -700. Untrained, they score about 90 and -1150.
@pytest.mark.parametrize(("example", "steps", "least"), [("dqn_cartpole", 8000, 150), ("ppo_pendulum", 41_600, -950)])
def test_a_learning_example_learns(example, steps, least, tmp_path):
    mean, taken = re.search(r"mean return (\S+) after (\d+) steps", run(tmp_path, example, "--steps", steps)).groups()
    assert float(mean) >= least and int(taken) < steps + 2200


@pytest.mark.parametrize(("flag", "least", "most"), [("--hindsight", 0.9, 1), ("--no-hindsight", 0, 0.1)])
def test_bit_flipping_is_solved_only_with_hindsight(flag, least, most, tmp_path):
    solved = re.search(r"solved (\S+) after 17920 steps", run(tmp_path, "her_bit_flipping", flag))[1]
    assert least <= float(solved) <= most


def test_a_team_learns_to_cooperate(tmp_path):
    """In these steps it reaches about 9 of 10, and random actions score 3."""
    out = run(tmp_path, "ppo_team", "--steps", 32_000)
    learned, at_random = map(float, re.search(r"mean return (\S+) .* at random (\S+)", out).groups())
    assert learned > 7.2 and 2.5 < at_random < 3.5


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


def test_sac_learns_from_actors_in_the_background(tmp_path):
    """Untrained, it scores about -1200."""
    command = [sys.executable, ROOT / "examples/sac_actors.py", "--goal", "-600", "--steps", "30000"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"mean return (\S+) after", done.stdout)[1]) >= -600

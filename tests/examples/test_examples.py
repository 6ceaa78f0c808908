"""Each example runs briefly, and what it did is read from its variables. No test waits for a score to be reached."""

import re
import runpy
import sys

import pytest

import vecenv
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    import torch

    def run(example, *flags):
        monkeypatch.setattr(sys, "argv", [example, *map(str, flags)])
        variables = runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
        out, err = capsys.readouterr()
        assert "100%" in err
        if "Figure" in variables:
            assert (tmp_path / f"{example}.png").read_bytes().startswith(b"\x89PNG")
        return variables, out

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def updates(optimizer):
    """Every parameter has had as many, and is still a number."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    assert all(parameter.isfinite().all() for parameter in parameters)
    (count,) = {int(optimizer.state[parameter]["step"]) for parameter in parameters}
    return count


def test_dqn_learns_that_balancing_pays(run):
    found, out = run("dqn_cartpole", "--steps", 2000)
    rows = found["buffer"].sample(256).to_torch()
    assert re.search(r"mean return \S+ after 2\d\d\d steps", out) and updates(found["optimizer"]) == 9 * 32
    assert found["q"](rows.obs).mean() > 1 and rows.weight.std() > 0  # untrained, 0 and 0


@pytest.mark.parametrize(
    ("example", "steps", "returns"), [("ppo_pendulum", 6400, (-3300, 0)), ("ppo_team", 2000, (0, 10))]
)
def test_ppo_trains_all_its_networks(run, example, steps, returns):
    found, out = run(example, "--steps", steps)
    mean, taken = re.search(r"mean return (\S+) after (\d+) steps", out).groups()
    assert returns[0] < float(mean) <= returns[1] and steps <= int(taken) < steps + found["STEPS_PER_ROUND"]
    assert updates(found["optimizer"]) > 0


def test_hindsight_gives_bit_flipping_the_successes_that_it_lacks(run):
    found, out = run("her_bit_flipping", "--steps", 1)
    plain, relabelled = (found["buffer"].sample(2000, hindsight=one).reward == 0 for one in (None, found["hindsight"]))
    assert re.search(r"solved \S+ after 4480 steps", out) and updates(found["optimizer"]) == 400
    assert relabelled.sum() > 5 * plain.sum()


@pytest.mark.parametrize("kind", [[], ["--batched"]])
def test_the_atari_recipe_resumes_reports_true_scores_and_trains_on_lives(run, tmp_path, kind):
    flags = ("--num-envs", 1, "--warm-up", 960, "--capacity", 2000, *kind)
    _, first = run("atari_recipe", "--steps", 1000, *flags)
    found, second = run("atari_recipe", "--steps", 1016, *flags)
    assert "resumed" not in first and "resumed at step 1000 with 1000 steps of replay" in second
    assert "after 1016 steps and 7 updates" in second
    buffer = vecenv.ReplayBuffer.load(tmp_path / "atari.run")
    # Every hit scores at least 5, and is stored as 1.
    rewards = buffer.get(buffer.ids()).reward
    assert len(buffer) == 1016 and rewards.max() == 1
    assert float(re.search(r"mean score (\S+)", second)[1]) > rewards.sum()
    first_game = buffer.get(buffer.episodes()[0]).to_torch(found["device"])
    ends = found["targets"](first_game) == first_game.reward
    assert ends.sum() == 3 and first_game.terminated.sum() == 1  # three lives


@pytest.mark.parametrize("flags", [[], ["--lockstep"]])
def test_sac_learns_that_swinging_costs(run, flags):
    found, out = run("sac_actors", "--steps", 2000, *flags)
    rows = found["buffer"].get(range(1000)).to_torch()
    assert re.search(r"after \d+ steps", out) and len(found["buffer"]) >= 2000
    assert updates(found["critic_optimizer"]) == updates(found["policy_optimizer"]) >= 16
    assert found["values"](found["critics"], rows.obs, rows.action / 2).mean() < 0


def test_chunks_are_evaluated_on_each_task_and_failures_are_filmed(run, tmp_path):
    found, out = run("evaluate_chunks", "--seeds", 1, "--num-envs", 2)
    report = found["report"]
    assert [line.split()[0] for line in out.splitlines()[-5:-1]] == ["mars", "earth", "neptune", "all"]
    assert report.by("planet")["earth"].successes.all() and len(set(report.returns)) == 3
    assert len(list((tmp_path / "evaluation").glob("*.mp4"))) == (~report.successes).sum()

"""The commands and the example that resume, stopped as a scheduler stops them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import vecenv
from tests.support import ROOT, Process, assert_same, eventually, slow
from vecenv import cli

posix = pytest.mark.skipif(os.name != "posix", reason="it signals a job's processes")
HERE = __name__
LENGTHS_BY_0_2 = [15, 17, 35, 16, 26, 17, 17, 14, 23, 23]  # of the episodes in 256 steps, where that release went on


def left(obs):
    return np.zeros(len(obs), int)


class Failing(CartPoleEnv):
    taken = 0

    def step(self, action):
        self.taken += 1
        if str(self.taken) == os.environ.get("FAIL_AT"):
            raise RuntimeError("worn out")
        return super().step(action)


class Label:
    rebuilt = 0

    def __reduce__(self):
        return Label.rebuild, ()

    @staticmethod
    def rebuild():
        Label.rebuilt += 1
        return Label()


class Labelling(CartPoleEnv):
    def step(self, action):
        return *super().step(action)[:4], {"label": Label()}


def collect(out, *flags, env="CartPole-v1"):
    return ["collect", env, "--num-envs", "4", "--seed", "0", "--resume", "--json", "--out", str(out), *map(str, flags)]


def run(capsys, line):
    assert cli.main([*line, "--backend", "dummy"]) == 0
    return json.loads(capsys.readouterr().out)


def stored(path):
    buffer = vecenv.ReplayBuffer.load(path)
    rows = buffer.get(buffer.ids(), n_step=3)  # which shows where a segment is cut
    return {name: getattr(rows, name) for name in ("obs", "action", "reward", "next_obs", "steps", "env_id")}


@pytest.mark.parametrize("flags", [["--steps"], ["--actors", "--steps"], ["--episodes"]])
def test_collect_goes_on_wherever_a_save_is_cut_short(tmp_path, capsys, monkeypatch, flags):
    amounts = (4, 12) if "--episodes" in flags else (256, 640)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    expected = run(capsys, collect(whole, *flags, amounts[1]))
    run(capsys, collect(parts, *flags, amounts[0]))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "fsync", lambda _: sys.exit(9))
        run(capsys, collect(parts, "--save-every", 0, *flags, amounts[1]))
    found = run(capsys, collect(parts, *flags, amounts[1]))
    assert (found["steps"], found["episode_returns"]) == (expected["steps"], expected["episode_returns"])
    assert_same(stored(parts), stored(whole))


def test_collect_refuses_a_file_of_another_run(tmp_path, capsys):
    run(capsys, collect(out := tmp_path / "out", "--steps", 20))
    before = out.read_bytes()
    for line, message in [
        (collect(out, "--steps", 40, env="Acrobot-v1"), "ENV='CartPole-v1'"),
        (collect(out, "--steps", 40, "--num-envs", 3), "num_envs=4"),
        (collect(out, "--steps", 40, "--policy", f"{HERE}:left"), "--policy=None"),
        (collect(out, "--steps", 40, "--capacity", 10), "--capacity=None"),
        (collect(out, "--steps", 40, "--info-keys"), "--info-keys=None"),
        (collect(out, "--steps", 40, "--actors"), "--actors=False"),
        (collect(out, "--steps", 40, "--kwargs", '{"sutton_barto_reward": true}'), "--kwargs={}"),
        (["collect", "CartPole-v1", "--steps", "9", "--resume"], "--resume needs --out"),
    ]:
        assert cli.main([*line, "--backend", "dummy"]) == 2
        assert message in capsys.readouterr().err
    assert out.read_bytes() == before


AGENT = """
import numpy as np
rng, calls = np.random.default_rng(0), 0

def act(obs):
    global calls
    calls += 1
    return (rng.integers(2, size=len(obs)) + np.random.randint(2, size=len(obs)) + calls // 3) % 2
"""


def test_collect_goes_on_with_its_policys_memory_and_draws(tmp_path, capsys, monkeypatch):
    (tmp_path / "drawing_agent.py").write_text(AGENT)
    monkeypatch.syspath_prepend(tmp_path)
    for name, steps in [("parts", 128), ("parts", 256), ("whole", 256)]:
        run(capsys, collect(tmp_path / name, "--steps", steps, "--policy", "drawing_agent:act"))
        del sys.modules["drawing_agent"]
    assert_same(stored(tmp_path / "parts"), stored(tmp_path / "whole"))


def test_collect_does_not_go_on_without_its_policy_or_from_a_plain_checkpoint(tmp_path, capsys):
    run(capsys, collect(out := tmp_path / "out", "--steps", 20, "--policy", f"{HERE}:left"))
    assert cli.main(collect(out, "--steps", 40, "--backend", "dummy")) == 2
    assert "and this run has --policy=None" in capsys.readouterr().err
    vecenv.ReplayBuffer.load(out).save(out)
    assert cli.main(collect(out, "--steps", 40, "--backend", "dummy")) == 2
    assert "not collected with --resume" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flags", [["dummy"], ["dummy", "--actors"], slow(["shmem"]), slow(["shmem", "--actors"])])
def test_collect_saves_its_steps_when_an_env_fails(tmp_path, capsys, monkeypatch, flags):
    line = collect(out := tmp_path / "out", "--steps", 800, "--backend", *flags, env=f"{HERE}:Failing")
    monkeypatch.setenv("FAIL_AT", "100")
    with pytest.raises(Exception, match="worn out"):
        cli.main(line)
    before = stored(out)
    assert 200 <= len(before["obs"]) <= 400
    monkeypatch.delenv("FAIL_AT")
    assert cli.main(line) == 0
    result, after = json.loads(capsys.readouterr().out), stored(out)
    assert 800 <= result["steps"] == result["stored_steps"] == len(after["obs"])
    assert_same(after["obs"][: len(before["obs"])], before["obs"])


def test_collect_unpickles_only_when_it_is_allowed(tmp_path, capsys):
    line = collect(tmp_path / "out", env=f"{HERE}:Labelling")
    with pytest.warns(UserWarning, match="allow_pickle"):
        run(capsys, [*line, "--steps", "20"])
        Label.rebuilt = 0
        assert cli.main([*line, "--steps", "40", "--backend", "dummy"]) == 2
        assert "pass --allow-pickle" in capsys.readouterr().err and not Label.rebuilt
        assert run(capsys, [*line, "--steps", "40", "--allow-pickle"])["stored_steps"] == 40


@pytest.mark.parametrize(("name", "flags"), [("collector", []), ("actors", ["--actors"])])
def test_collect_goes_on_from_the_two_files_of_release_0_2(tmp_path, capsys, name, flags):
    for path in (ROOT / "tests/data/collect-0.2").glob(f"{name}.*"):
        shutil.copy(path, tmp_path)
    line = collect(out := tmp_path / f"{name}.vecenv", "--num-envs", 2, *flags)
    before = stored(out)["obs"]
    run(capsys, [*line, "--steps", "192"])
    assert [path.name for path in tmp_path.iterdir()] == [out.name]
    assert run(capsys, [*line, "--steps", "256"])["episode_lengths"] == LENGTHS_BY_0_2
    assert_same(stored(out)["obs"][: len(before)], before)
    assert len(vecenv.ReplayBuffer.load(out).episodes()) == len(LENGTHS_BY_0_2)  # none was cut


@posix
@pytest.mark.slow
def test_collect_saves_when_every_process_is_signalled(tmp_path, capsys):
    import psutil

    line = [sys.executable, "-m", "vecenv", *collect(out := tmp_path / "out", "--steps", 10**6, "--save-every", 0.2)]
    with Process(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        assert eventually(out.exists, 60)
        for process in (*psutil.Process(job.pid).children(recursive=True), job):
            os.kill(process.pid, signal.SIGUSR1)
        steps = json.loads(job.communicate(timeout=60)[0])["steps"]
    assert job.returncode == 128 + signal.SIGUSR1 and len(vecenv.ReplayBuffer.load(out)) == steps
    for path in (out, tmp_path / "whole"):
        run(capsys, collect(path, "--steps", steps + 300))
    assert_same(stored(out), stored(tmp_path / "whole"))


@posix
@pytest.mark.slow
def test_dqn_stopped_twice_ends_with_the_same_weights(tmp_path):
    torch = pytest.importorskip("torch")
    # The example signals itself in its n-th update, so that no timer decides where it stops.
    driver = """
        import os, runpy, sys, vecenv
        number, count = int(sys.argv.pop(1)), iter(range(int(sys.argv.pop(1)), -10**6, -1))
        sample = vecenv.ReplayBuffer.sample
        def signalling(*args, **options):
            if next(count) == 0:
                os.kill(os.getpid(), number)
            return sample(*args, **options)
        vecenv.ReplayBuffer.sample = signalling
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """

    def train(name, number=0):
        line = [str(int(number)), "40", ROOT / "examples/dqn_cartpole.py", "--steps", "2000", "--checkpoint", name]
        done = subprocess.run([sys.executable, "-c", textwrap.dedent(driver), *line], cwd=tmp_path, capture_output=True)
        assert done.returncode == (number and 128 + number), done.stderr
        return int(done.stdout.split()[3])

    def saved(name):
        q = torch.nn.Module()
        q.load_state_dict = (weights := {}).update
        skipped = dict.fromkeys(["target_q", "optimizer", "buffer", "collector", "tester"])
        return vecenv.load_run(tmp_path / name, q=q, **skipped)["loop"], weights

    starts = [train("stopped", number) for number in (signal.SIGTERM, signal.SIGINT, 0)]
    assert train("unbroken") == starts[0] < starts[1] < starts[2]
    (loop, ours), (unbroken_loop, theirs) = saved("stopped"), saved("unbroken")
    assert loop == unbroken_loop and len(ours) == 6 and all(torch.equal(ours[name], theirs[name]) for name in theirs)

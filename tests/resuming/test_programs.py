"""The commands and the example that resume, stopped as a scheduler stops them."""

import contextlib
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import time

import pytest

import vecenv
from tests.resuming.test_collectors import rows
from tests.support import ROOT, Process, assert_same, eventually, slow
from vecenv import cli
from vecenv.cli.check import trial
from vecenv.cli.targets import Target

posix = pytest.mark.skipif(os.name != "posix", reason="it signals a job's processes")


def collect(out, *flags, env="CartPole-v1"):
    return ["collect", env, "--num-envs", "4", "--seed", "0", "--resume", "--json", "--out", str(out), *map(str, flags)]


def run(capsys, line):
    assert cli.main([*line, "--backend", "dummy"]) == 0
    return json.loads(capsys.readouterr().out)


def stored(path, env=None):
    return rows(vecenv.ReplayBuffer.load(path), env)


@pytest.mark.parametrize("flags", [["--steps"], ["--actors", "--steps"], ["--episodes"]])
def test_collect_goes_on_wherever_a_save_is_cut_short(tmp_path, capsys, monkeypatch, flags):
    amounts = (4, 12) if "--episodes" in flags else (256, 640)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    expected = run(capsys, collect(whole, *flags, amounts[1]))
    run(capsys, collect(parts, *flags, amounts[0]))
    for _ in range(2):  # the state's file is written, and the buffer's is not
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(vecenv.ReplayBuffer, "save", lambda *_: sys.exit(9))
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
        (["collect", "CartPole-v1", "--steps", "9", "--resume"], "--resume needs --out"),
    ]:
        with contextlib.suppress(SystemExit):
            assert cli.main([*line, "--backend", "dummy"]) == 2
        assert message in capsys.readouterr().err
    assert out.read_bytes() == before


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


@pytest.mark.parametrize(("env", "resumable"), [slow("Seeded", True), slow("Levelling", False)])
def test_check_says_whether_an_env_can_be_resumed(env, resumable):
    result = trial.run(Target(f"tests.resuming.envs:{env}", None), None, 60, 60, False)
    found = [one["problem"] for one in result["findings"] if one["check"] == "resume"]
    assert result["ok"] and result["resumable"] is resumable and len(found) == (not resumable)
    assert resumable or found[0].endswith("it did not come back the same")


@posix
@pytest.mark.slow
def test_dqn_stopped_five_times_ends_with_the_same_weights(tmp_path):
    torch = pytest.importorskip("torch")

    def start(name):
        line = [sys.executable, str(ROOT / "examples/dqn_cartpole.py"), "--steps", "6000", "--checkpoint", name]
        job = Process(line, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        return job, int(job.stdout.readline().split()[-1])

    chance, starts = random.Random(0), []
    for number in [signal.SIGTERM, signal.SIGINT] * 2 + [signal.SIGTERM]:
        job, step = start("stopped")
        with job:
            time.sleep(chance.uniform(0.05, 0.25))
            job.send_signal(number)
        assert job.returncode == 128 + number
        starts.append(step)
    assert starts == sorted(set(starts))
    for name in ("stopped", "unbroken"):
        with start(name)[0] as job:
            job.communicate(timeout=100)
        assert job.returncode == 0
    ours, theirs = (pickle.loads((tmp_path / name).read_bytes()) for name in ("stopped", "unbroken"))
    assert ours["loop"] == theirs["loop"] and ours["optimizer"]["state"][0]["step"] > 1000
    assert all(torch.equal(ours["q"][name], theirs["q"][name]) for name in theirs["q"])

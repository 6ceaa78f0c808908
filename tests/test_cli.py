import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import vecenv
from tests.support import ROOT, eventually
from vecenv.cli import main

MINE = """
import pathlib, sys
sys.path.append({root!r})
from tests.envs import Counter

def make(length=3):
    print("noise from the env")
    return Counter(0, length)

def act(obs):
    if obs[0, 1] == 20:
        pathlib.Path("under_way").touch()
    return obs[:, 2] + 5
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "mine.py").write_text(MINE.format(root=str(ROOT)))
    program = Path(sys.executable).with_name("vecenv")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda line, *more: subprocess.Popen([program, *line.split(), *more], cwd=tmp_path, **pipes)


def assert_rows_of_mine(path, count):
    buffer = vecenv.ReplayBuffer.load(path)
    rows = buffer.get(buffer.ids())
    assert len(buffer) == count
    assert (rows.action == rows.obs[:, 2] + 5).all() and (rows.next_obs - rows.obs == [0, 0, 1]).all()


def test_collect_from_a_factory(command, tmp_path):
    line = "collect mine:make --episodes 5 --num-envs 2 --policy mine:act --out b.vecenv --json --kwargs"
    out, err = command(line, '{"length": 4}').communicate()
    result = json.loads(out)
    assert result["episode_lengths"] == [4] * 5 and result["mean_return"] == pytest.approx(10.26)
    assert "5/5" in err and "noise from the env" in err
    assert_rows_of_mine(tmp_path / "b.vecenv", 20)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_collect_saves_when_it_is_stopped(command, tmp_path, number):
    with command("collect mine:make --steps 5000000 --policy mine:act --out b.vecenv --json") as process:
        started = eventually((tmp_path / "under_way").exists, 60)
        process.send_signal(number)
        out, err = process.communicate()
    assert started and process.returncode == 128 + number and "Traceback" not in err
    result = json.loads(out)
    assert result["stored_steps"] >= 8 * 60
    assert_rows_of_mine(tmp_path / "b.vecenv", result["stored_steps"])


def test_collect_keeps_an_earlier_file_when_it_got_nothing(tmp_path):
    (out := tmp_path / "b.vecenv").write_text("earlier")
    with pytest.raises(TypeError):
        main(f"collect CartPole-v1 --steps 9 --backend dummy --policy os:getpid --out {out}".split())
    assert out.read_text() == "earlier"


def test_collect_asks_for_h5py_before_it_collects(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert main(f"collect CartPole-v1 --steps 9 --backend dummy --out {tmp_path / 'run.H5'}".split()) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert "vecenv[hdf5]" in message


def test_collect_reports_in_words(capsys):
    assert main(["collect", "CartPole-v1", "--steps", "500", "--seed", "1", "--backend", "dummy"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["envs", "steps", "returns", "memory"]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("collect CartPol-v1 --steps 1", "CartPol"),
        ("collect nowhere:make --steps 1", "nowhere"),
        ("collect json:nothing --steps 1", "nothing"),
        ("collect CartPole-v1 --steps 1 --policy act", "--policy"),
        ("collect CartPole-v1 --steps 1 --kwargs [1]", "--kwargs"),
        ('collect CartPole-v1 --steps 1 --kwargs {{"g":3.7}}', "--kwargs"),
        ("collect CartPole-v1 --steps 1 --kwargs {1:2}", "--kwargs"),
        ('collect CartPole-v1 --steps 1 --kwargs {"mass":1}', "mass"),
        ("collect CartPole-v1 --steps 1 --out /no/such/folder/b", "--out"),
        ('collect FrozenLake-v1 --steps 1 --backend dummy --kwargs {"map_name":"9x9"}', "9x9"),
        ("bench CartPol-v1", "CartPol"),
        ("bench CartPole-v1 --replay", "--replay"),
        ("bench --kwargs {}", "--kwargs"),
    ],
)
def test_a_mistake_gets_one_line(capsys, line, named):
    assert main(line.split()) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert named in message


QUICK = "--seconds 0.01 --rounds 1"


def test_bench_workloads(command):
    out, err = command(f"bench {QUICK} --json --workloads cartpole8 stragglers").communicate()
    assert out, err
    result = json.loads(out)["workloads"]["cartpole8"]
    rows = {row["name"]: row for row in result["runners"]}
    assert {"vecenv shmem", "Gymnasium AsyncVectorEnv", "SB3 SubprocVecEnv", "bare loop", "limit"} <= set(rows)
    assert set(result["skipped"].values()) <= {"not installed"}
    best = max(row["steps_per_second"] for row in rows.values() if row["role"] == "peer")
    assert rows["vecenv shmem"]["x_best_peer"] == pytest.approx(rows["vecenv shmem"]["steps_per_second"] / best)


def test_bench_ends_with_a_line_that_works(command, tmp_path):
    out, err = command(f"bench mine:make {QUICK} --num-envs 2 --policy-ms 1 --kwargs", '{"length": 7}').communicate()
    assert "memory, MB" in out and "99%" in out, err
    code = f"import vecenv; {out.splitlines()[-1]}".replace("vecenv.make", "envs = vecenv.make")
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; print(envs.get_attr('length'))"], cwd=tmp_path)
    assert b"(7, 7)" in printed

import json
import signal
import sys

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.support import eventually
from vecenv.cli import main


def assert_rows_of_mine(path, count):
    buffer = vecenv.ReplayBuffer.load(path)
    rows = buffer.get(buffer.ids())
    assert len(buffer) == count
    assert (rows.action == rows.obs[:, 2] + 5).all() and (rows.next_obs - rows.obs == [0, 0, 1]).all()


@pytest.mark.parametrize("flag", ["", "--actors"])
@pytest.mark.slow
def test_collect_from_a_factory(command, tmp_path, flag):
    line = f"collect mine:make {flag} --episodes 5 --num-envs 2 --policy mine:act --out b.vecenv --json --kwargs"
    out, err = command(line, '{"length": 4}').communicate()
    result = json.loads(out)
    assert result["episode_lengths"] == [4] * 5 and result["mean_return"] == pytest.approx(10.26)
    assert "5/5" in err and "noise from the env" in err
    assert_rows_of_mine(tmp_path / "b.vecenv", 20)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.posix
@pytest.mark.slow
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


WANDERING = """
import os, mine
os.makedirs("imported", exist_ok=True), os.chdir("imported")

def make():
    os.makedirs("made", exist_ok=True), os.chdir("made")
    return mine.make()

def act(obs):
    os.makedirs("acted", exist_ok=True), os.chdir("acted")
    return mine.act(obs)
"""


@pytest.mark.parametrize("minari", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_relative_paths_start_where_the_command_did(command, tmp_path, monkeypatch, minari):
    if minari:
        pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")
    (tmp_path / "wandering.py").write_text(WANDERING)
    (tmp_path / "runs").mkdir()
    line = "collect wandering:make --policy wandering:act --episodes 2 --num-envs 1 --backend dummy --out runs/b.vecenv"
    _, err = command(line + " --minari mine-v0" * minari).communicate()
    assert (tmp_path / "imported/made/acted").is_dir() and "Traceback" not in err, err
    assert_rows_of_mine(tmp_path / "runs/b.vecenv", 6)
    assert (tmp_path / "datasets/mine-v0").is_dir() == minari


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_collect_vector_rewards(tmp_path, capfd):
    pytest.importorskip("mo_gymnasium")
    line = ["collect", "mo_gymnasium:deep-sea-treasure-v0", "--episodes", "3", "--backend", "dummy", "--seed", "0"]
    assert main([*line, "--json", "--out", str(tmp_path / "b.vecenv")]) == 0
    result, buffer = json.loads(capfd.readouterr().out), vecenv.ReplayBuffer.load(tmp_path / "b.vecenv")
    assert [-time for _, time in result["episode_returns"]] == result["episode_lengths"]
    assert buffer.get(buffer.ids()).reward.sum(0) / 3 == pytest.approx(result["mean_return"])
    assert main(line) == 0 and "mean [{:.2f}, {:.2f}], min [".format(*result["mean_return"]) in capfd.readouterr().out


class Camera(gymnasium.Env):
    """Its episodes get longer. Each frame, and a large array in its info, is filled with the step's number."""

    observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    length = 0

    def reset(self, *, seed=None, options=None):
        self.length, self.time = self.length + 1, 0
        return np.zeros((64, 64, 3), np.uint8), {}

    def step(self, action):
        self.time += 1
        info = {"is_success": self.time == self.length, "depth": np.full(5000, self.time, np.uint8)}
        return np.full((64, 64, 3), self.time, np.uint8), 0.0, self.time == self.length, False, info


@pytest.mark.filterwarnings("ignore:a ReplayBuffer of capacity")
@pytest.mark.parametrize("flags", ["--episodes 40", "--episodes 40 --actors", "--episodes 40 --resume", "--steps 400"])
def test_collect_keeps_all_with_its_infos_in_little_memory(flags, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("VECENV_AVAILABLE_MEMORY", "2e6")
        assert (
            main(f"collect {__name__}:Camera --num-envs 2 --backend dummy --json --out {tmp_path}/b {flags}".split())
            == 0
        )
    result, buffer = json.loads(capsys.readouterr().out), vecenv.ReplayBuffer.load(tmp_path / "b")
    rows = buffer.get(buffer.ids())
    assert 400 <= result["steps"] == len(buffer) == buffer.capacity and len(buffer.episodes()) == result["episodes"]
    assert result["episodes"] == 40 or "--steps" in flags
    assert (rows.next_info["is_success"] == rows.terminated).all()
    assert (rows.next_obs[:, 9, 9, 0] == rows.next_info["depth"][:, 9]).all() and (rows.next_obs - rows.obs == 1).all()
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_collect_keeps_less_only_when_it_is_told_to(tmp_path, capsys):
    line = (
        f"collect {__name__}:Camera --steps 40 --backend dummy --capacity 10 --info-keys is_success --out {tmp_path}/b"
    )
    assert main(line.split()) == 0 and "only the newest 10 of 40" in capsys.readouterr().err
    buffer = vecenv.ReplayBuffer.load(tmp_path / "b")
    assert len(buffer) == 10 and set(buffer.get(buffer.ids()).next_info) - {"_is_success"} == {"is_success"}


@pytest.mark.parametrize("flags", ["--backend dummy", pytest.param("--actors --num-workers 2", marks=pytest.mark.slow)])
def test_a_dataset_goes_on_where_it_stopped(flags, tmp_path, capsys):
    line = f"collect CartPole-v1 --num-envs 2 --seed 0 --json --dataset {tmp_path}/d {flags} --episodes".split()
    for total in (4, 9, 9):
        assert main([*line, str(total)]) == 0
        result, dataset = json.loads(capsys.readouterr().out), vecenv.Dataset(tmp_path / "d")
        assert result["episodes"] == total and result["stored_steps"] == result["steps"] == len(dataset)
        assert sorted(one.length for one in dataset.records()) == sorted(result["episode_lengths"])
    assert len({dataset.get(one.ids[:1]).obs.tobytes() for one in dataset.records()}) == 9
    for other in ("--policy os:getpid", "--info-keys", "--resume"):
        assert main([*line, "20", *other.split()]) == 2 and "--dataset" in capsys.readouterr().err


def test_a_dataset_that_a_program_began_is_added_to_by_turns(tmp_path):
    def record():
        with vecenv.make("CartPole-v1", 2, backend="dummy") as envs:
            spaces = envs.single_observation_space, envs.single_action_space
            with vecenv.Dataset.create(tmp_path, *spaces, exist_ok=True) as data:
                vecenv.Collector(envs, None, data, seed=0).collect(episodes=2)

    record()
    assert main(f"collect CartPole-v1 --backend dummy --num-envs 2 --episodes 6 --dataset {tmp_path}".split()) == 0
    record()
    assert len(vecenv.Dataset(tmp_path).episodes()) == 8


def test_a_dataset_keeps_the_frames_and_the_chosen_infos(tmp_path):
    line = f"collect {__name__}:Camera --num-envs 2 --backend dummy --info-keys is_success --dataset {tmp_path} --steps"
    assert main([*line.split(), "10"]) == main([*line.split(), "30"]) == 0
    dataset = vecenv.Dataset(tmp_path)
    rows = dataset.get(dataset.ids())
    assert 30 <= len(dataset) < 32 and (rows.next_obs - rows.obs == 1).all()
    assert (rows.next_info["is_success"] == rows.terminated).all() and "depth" not in rows.next_info


@pytest.mark.filterwarnings("ignore:.*native batch")
@pytest.mark.parametrize("flag", ["", "--actors"])
def test_a_native_batch_is_collected_and_goes_on_with_new_episodes(flag, tmp_path):
    line = f"collect batched:CartPole-v1 {flag} --backend dummy --seed 0 --resume --out {tmp_path}/b --steps".split()
    assert main([*line, "200"]) == main([*line, "400"]) == 0
    buffer = vecenv.ReplayBuffer.load(tmp_path / "b")
    assert len(np.unique(buffer.get(buffer.ids()).obs, axis=0)) == len(buffer) >= 400

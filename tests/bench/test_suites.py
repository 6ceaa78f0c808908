"""Every suite runs from its flag, at a small size. No time is judged."""

import functools
import json
import os

import gymnasium as gym
import pytest

from vecenv.cli import main
from vecenv.cli.bench import charts, datasets, evaluating, features, hosts, replay, report, sb3, shapes, workloads
from vecenv.cli.bench.envs import CARTPOLE
from vecenv.cli.bench.task import Plan, Race, Task

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(capsys, monkeypatch):
    """Runs the command on workloads of two envs, and returns its JSON."""
    for race in workloads.WORKLOADS.values():
        monkeypatch.setattr(race.task, "num_envs", 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # more would spin against the other tests
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # Tianshou compiles for seconds in each process
    preload = hosts.preload  # one server has the peers for all these tests
    monkeypatch.setattr(
        hosts, "preload", lambda modules: preload(["stable_baselines3", "tianshou.env", "torch._dynamo"])
    )

    def run(line):
        assert main(f"bench --seconds 0.001 --rounds 1 --warm-up 0 --json {line}".split()) == 0
        found = json.loads(capsys.readouterr().out)
        for results in found.get("conditions", {"": found.get("workloads")}).values():
            for title, result in results.items():
                assert set(result["skipped"].values()) <= {"not installed"}
                for shown in (report.text(title, result), report.markdown("", results)):
                    assert all(name in shown for name in rows(result))
        return found

    return run


def rows(result):
    return {row["name"]: row for row in result["runners"]}


def test_every_contender_runs_the_standard_workloads(bench):
    pytest.importorskip("stable_baselines3")
    results = bench("--workloads cartpole8 stragglers")["workloads"]
    for title, result in results.items():
        assert {*rows(result), *result["skipped"]} == {one.name for one in workloads.WORKLOADS[title].contenders}
    assert {"vecenv shmem", "Gymnasium AsyncVectorEnv", "SB3 SubprocVecEnv", "limit"} < set(rows(results["cartpole8"]))
    assert rows(results["stragglers"])["vecenv shmem wait_num=2"]["steps_per_second"] < 2000  # each step sleeps 1 ms


def test_every_peer_gets_the_policy(bench):
    pytest.importorskip("stable_baselines3")
    only = "--only dummy SyncVectorEnv DummyVecEnv DummyVectorEnv ParallelEnv"
    conditions = bench(f"--workloads camera8 collect-cartpole64 --conditions policy policy1-busy {only}")["conditions"]
    assert list(conditions) == ["torch policy", "torch policy, 1 thread, 1 busy process"]
    for results in conditions.values():
        assert {"vecenv dummy", "SB3 DummyVecEnv"} < set(rows(results["camera8"]))
        assert "vecenv dummy" in rows(results["collect-cartpole64"])


def test_inference_of_a_given_length_leaves_out_the_loops_that_have_no_batch(bench):
    found = bench("--workloads cartpole8 --policy-ms 1 --only dummy limit")
    assert found["setup"]["conditions"] == ["inference"] and list(rows(found["workloads"]["cartpole8"])) == [
        "vecenv dummy"
    ]


def test_a_workload_whose_env_is_missing_is_skipped(bench, monkeypatch):
    monkeypatch.setitem(
        workloads.WORKLOADS, "pong16", Race(Task(lambda: __import__("no_atari"), 2), workloads.STEPPING)
    )
    found = bench("--workloads pong16 cartpole8 --only dummy")
    assert list(found["workloads"]) == ["cartpole8"] and "no_atari" in found["skipped"]["pong16"]


def test_actors(bench, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setitem(workloads.WORKLOADS, "cartpole64", Race(Task(CARTPOLE, 1), []))  # each actor imports torch
    collecting, sending = bench("--actors cartpole64 --seconds 0.05")["workloads"].values()
    ours, background, limit, *loops = collecting["runners"]
    assert (ours["name"], limit["name"], len(loops)) == ("vecenv Actors", "limit", 2)
    assert ours["parent_share"] > 0 and background["parent_share"] > 0
    assert sending["best_peer"] == "one copy" and rows(sending)["vecenv set_weights"]["us"] > 0


def test_groups(bench, monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.setitem(workloads.WORKLOADS, "pong16", Race(Task(CARTPOLE, 4), []))
    found = bench("--groups")
    speeds = {name: row["steps_per_second"] for name, row in rows(found["workloads"]["pong16"]).items()}
    # No call of the policy returns sooner than its sleep, and in two groups each call serves half of the envs.
    most = 4 / (found["wait_ms"] / 1000)
    assert 0 < speeds["lockstep"] < most and 0 < speeds["groups=2"] < most / 2


def test_teams(bench, monkeypatch):
    pytest.importorskip("supersuit")
    monkeypatch.setattr(features, "Task", lambda factory, num_envs: Task(factory, 2))
    (result,) = bench("--teams")["workloads"].values()
    assert list(rows(result)) == ["vecenv shmem", "SuperSuit num_cpus=0", "SuperSuit num_cpus=2"]


def test_resume(bench, monkeypatch):
    endless = functools.partial(gym.make, "Pendulum-v1", max_episode_steps=10_000)
    monkeypatch.setitem(workloads.WORKLOADS, "cheetah16", Race(Task(endless, 2), []))
    result = bench("--resume")["workloads"]["cheetah16"]
    ours = rows(result)["resumable"]
    assert result["best_peer"] == "plain" and ours["load_ms"] > 0
    assert ours["open_steps"] == 2 * 600  # the fourth of seven states, which are 150 steps apart


def test_startup(bench):
    (result,) = bench("--startup --only vecenv Gymnasium")["workloads"].values()
    assert list(rows(result)) == ["vecenv shmem", "Gymnasium AsyncVectorEnv"]
    assert all(row["seconds"] > 0 and row["memory_mb"] > 10 for row in result["runners"])


def test_replay(bench, monkeypatch):
    pytest.importorskip("stable_baselines3")
    monkeypatch.setattr(replay, "_ROWS", 3200)
    monkeypatch.setattr(replay, "_IMAGE_ROWS", 200)
    results = bench("--replay")["workloads"]
    assert list(rows(results["append, by size"])) == ["vecenv, 320 rows", "vecenv, 3,200 rows", "vecenv, 32,000 rows"]
    for title in ("uniform sample, 3,200 rows", "append, 3,200 rows", "hindsight", "step + hindsight"):
        assert list(rows(results[title]))[:2] == ["vecenv", "SB3"]
    sizes = {name: row["bytes_per_step"] for name, row in rows(results["stacks of Pong"]).items()}
    assert sizes["vecenv, compressed"] < 84 * 84 < sizes["vecenv"] < sizes["SB3"] / 7
    for shape in ("(9, 84, 84)", "(84, 84, 9)"):
        assert 1 < rows(results[f"3 RGB frames as {shape}"])["vecenv"]["bytes_per_step"] / (3 * 84 * 84) < 1.1
    assert 4 <= rows(results["rewards of 2,000 stacks"])["vecenv"]["bytes_per_step"] < 200  # a stack has 28,224
    assert results["sequences of stacks"]["best_peer"] == "all fields"
    assert list(rows(results["a learner that sleeps"])) == ["vecenv batches", "plain draws"]


def test_dataset(bench, monkeypatch):
    pytest.importorskip("torch._dynamo")  # a CUDA build's Triton crashes if a later test imports it after OSMesa
    monkeypatch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", "osmesa"))
    for name, value in {"_EPISODES": 2, "_LENGTH": 16, "_BATCHES": 1}.items():
        monkeypatch.setattr(datasets, name, value)
    found = bench("--dataset")
    if found["skipped"]:
        pytest.skip(found["skipped"]["dataset"])
    assert [len(result["runners"]) >= 2 for result in found["workloads"].values()] == [True] * 4
    sizes = found["times_smaller"]
    assert 1 < sizes["moving camera, exact"] < min(sizes["fixed camera, exact"], sizes["moving camera, video"])


def test_dataset_is_skipped_without_a_renderer(bench, monkeypatch):
    monkeypatch.setattr(datasets, "Filmed", lambda length: __import__("no_renderer"))
    found = bench("--dataset")
    assert not found["workloads"] and "MUJOCO_GL" in found["skipped"]["dataset"]


def test_sb3(bench, monkeypatch):
    pytest.importorskip("stable_baselines3")
    atari = Task(sb3.TASKS["ALE/Pong-v5"].factory, 1)
    monkeypatch.setattr(sb3, "TASKS", {"CartPole-v1": Task(CARTPOLE, 1), "ALE/Pong-v5": atari})
    monkeypatch.setattr(sb3, "_REPLAY_STEPS", 128)
    found = bench("--sb3 CartPole-v1")
    assert list(rows(found["workloads"]["CartPole-v1"])) == ["vecenv", "SubprocVecEnv", "DummyVecEnv"]
    assert "replay" not in found
    found = bench("--sb3 --only DummyVecEnv")
    assert list(found["workloads"]) == ["CartPole-v1", "ALE/Pong-v5"]
    sizes = found["replay"]["bytes_per_step"]
    assert sizes["SB3"] > 2 * 4 * 84 * 84 > 6 * sizes["vecenv, frame_stack=4"]


def test_charts(bench, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(charts, "_SHAPES", [(2, 4)])
    monkeypatch.setattr(charts, "_COSTS", [1e-3])
    monkeypatch.setattr(charts, "_LINES", {name: charts._LINES[name] for name in ("vecenv dummy", workloads.SYNC.name)})
    monkeypatch.chdir(tmp_path)
    small, costly = bench("--charts charts")["workloads"].values()
    assert small["observation_bytes"] == 104
    assert [0 < row["steps_per_second"] <= 1000 for row in costly["runners"]] == [True, True]
    assert [path.read_bytes()[1:4] for path in (tmp_path / "charts").iterdir()] == [b"PNG", b"PNG"]


def test_shapes(bench, monkeypatch):
    monkeypatch.setattr(shapes, "Task", lambda factory, num_envs: Task(factory, 4))
    monkeypatch.setattr(features, "ACTORS_WORKLOADS", ["cartpole64"])
    races = shapes._races(Plan(1, 1))
    results = bench("--shapes --only vecenv peers limit arrays EnvPool")["workloads"]
    assert list(results) == list(races)
    for title, result in results.items():
        assert {*rows(result), *result["skipped"]} == {one.name for one in races[title].contenders}
    assert rows(results["waiting32"])["limit"]["steps_per_second"] == 4 / 0.005
    assert 0 < rows(results["waiting32"])["vecenv shmem"]["of_limit"] < 1
    assert rows(results["async512"])["vecenv, first ready"]["memory_mb"] > 0


def test_evaluate(bench, monkeypatch):
    monkeypatch.setattr(evaluating, "_JOBS", 16)
    monkeypatch.setattr(evaluating, "_STEP_SECONDS", 0.0)
    ours, theirs = bench("--evaluate")["workloads"]["errands8"]["runners"]
    assert 0 < ours["busy"] < 1 and ours["x_best_peer"] == ours["steps_per_second"] / theirs["steps_per_second"]

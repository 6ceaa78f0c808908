"""The parts of `vecenv bench` that are too long to run whole."""

import inspect

import psutil
import pytest

import vecenv
from tests.support import alive, eventually
from vecenv.bench import charts, groups, startup, teams
from vecenv.bench.measure import Plan


def test_charts_are_drawn_from_what_was_measured(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(charts, "_SHAPES", [(2, 4)])
    monkeypatch.setattr(charts, "_COSTS", [1e-3])
    lines = {name: charts._LINES[name] for name in ("vecenv dummy", "Gymnasium SyncVectorEnv")}
    monkeypatch.setattr(charts, "_LINES", lines)
    result = charts.run(Plan(0.01, 1), tmp_path / "charts")
    assert result["observation_size"][0]["observation_bytes"] == 104
    assert [0 < row["steps_per_second"] <= 1000 for row in result["step_cost"][0]["runners"]] == [True, True]
    assert [path.read_bytes()[1:4] for path in (tmp_path / "charts").iterdir()] == [b"PNG", b"PNG"]


def test_startup_reports_each_runner(monkeypatch):
    monkeypatch.delitem(startup._RUNNERS, "SB3 SubprocVecEnv")
    result = startup.run(Plan(0, 1), num_envs=2)
    assert list(result["runners"]) == ["vecenv shmem", "Gymnasium AsyncVectorEnv"]
    assert all(row["seconds"] > 0 and row["memory_bytes"] > 10**7 for row in result["runners"].values())
    assert "2 x CartPole-v1" in startup.render(result)


def test_a_start_that_takes_too_long_is_ended_and_reported():
    before = set(psutil.Process().children(recursive=True))
    result = startup.run(Plan(0, 2, timeout=0.05), num_envs=2)
    assert not result["runners"] and "skipped Gymnasium AsyncVectorEnv: timed out" in startup.render(result)
    assert eventually(lambda: not any(alive(p.pid) for p in set(psutil.Process().children(recursive=True)) - before))


@pytest.mark.skipif("groups" not in inspect.signature(vecenv.Collector).parameters, reason="needs Collector(groups=)")
@pytest.mark.slow
def test_groups_are_compared_with_lockstep_under_a_policy_that_sleeps():
    result = groups.run(Plan(0.01, 2), "cartpole64")
    rows = {row["name"]: row["steps_per_second"] for row in result["runners"]}
    # No call of the policy returns sooner than its sleep, and in two groups each call serves half of the envs.
    most = 64 / (result["wait_ms"] / 1000)
    assert 0 < rows["lockstep"] < most and 0 < rows["groups=2"] < most / 2
    assert f"| {rows['groups=2'] / rows['lockstep']:.2f} (" in groups.render(result)


def test_a_team_is_compared_with_supersuit():
    pytest.importorskip("supersuit")
    result = teams.run(Plan(0.01, 2), num_envs=2)
    ours, theirs, *_ = result["runners"]
    assert not result["skipped"] and theirs["name"] == "SuperSuit num_cpus=0"
    assert f"| {ours['steps_per_second'] / theirs['steps_per_second']:.2f} (" in teams.render(result)

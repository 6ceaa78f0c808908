"""The parts of `vecenv bench` that are too long to run whole."""

import pytest

from vecenv.bench import charts, startup


def test_charts_are_drawn_from_what_was_measured(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(charts, "_SHAPES", [(2, 4)])
    monkeypatch.setattr(charts, "_COSTS", [1e-3])
    lines = {name: charts._LINES[name] for name in ("vecenv dummy", "Gymnasium SyncVectorEnv")}
    monkeypatch.setattr(charts, "_LINES", lines)
    result = charts.run(0.01, 1, tmp_path / "charts")
    assert result["observation_size"][0]["observation_bytes"] == 104
    assert [0 < row["steps_per_second"] <= 1000 for row in result["step_cost"][0]["runners"]] == [True, True]
    assert [path.read_bytes()[1:4] for path in (tmp_path / "charts").iterdir()] == [b"PNG", b"PNG"]


def test_startup_reports_each_runner(monkeypatch):
    monkeypatch.delitem(startup._RUNNERS, "SB3 SubprocVecEnv")
    result = startup.run(0, 1, num_envs=2)
    assert list(result["runners"]) == ["vecenv shmem", "Gymnasium AsyncVectorEnv"]
    assert all(row["seconds"] > 0 and row["memory_bytes"] > 10**7 for row in result["runners"].values())
    assert "2 x CartPole-v1" in startup.render(result)

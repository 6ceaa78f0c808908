import json

import numpy as np
import pytest

import vecenv
from tests.evaluation.envs import Errand, act, act_in_chunks, length_of, well_paid
from vecenv import Job

JOBS = [Job(seed, {"task": task, "goal": np.array([task, 0])}) for task in (2, 3) for seed in range(6)]


def evaluated(jobs, policy=act, num_envs=4, backend="dummy", **options):
    with vecenv.make(Errand, num_envs, backend=backend) as envs:
        return vecenv.evaluate(envs, policy, jobs, **options)


@pytest.mark.parametrize(("num_envs", "backend"), [(1, "dummy"), (16, "dummy"), (3, "shmem")])
def test_the_report_is_in_the_order_of_the_jobs(num_envs, backend, capsys):
    report = evaluated(JOBS, act, num_envs, backend)
    assert [(one.index, one.seed) for one in report.episodes] == [(i, job.seed) for i, job in enumerate(JOBS)]
    assert report.lengths.tolist() == report.returns.tolist() == [length_of(job.seed) for job in JOBS]
    assert report.successes.tolist() == [job.seed % job.options["task"] == 0 for job in JOBS]
    assert "12/12" in (bar := capsys.readouterr().err) and "success=41.7%" in bar


def test_it_groups_by_options_envs_and_functions():
    report = evaluated([*JOBS, Job(0, env=well_paid)])
    assert {task: one.successes.sum() for task, one in report.by("task").items()} == {2: 3, 3: 2, None: 1}
    assert list(report.by("goal")) == [(2, 0), (3, 0), None]
    assert report.by("task", "seed")[3, 4].episodes == [report.episodes[10]]
    assert report.by("env")[well_paid].returns.tolist() == [20]
    assert len(report.by(lambda episode: episode.length > 2)[False]) == 5
    with pytest.raises(KeyError, match="'tsak'.*'task', 'goal'"):
        report.by("tsak")
    rows = [line.split()[:3] for line in str(report.by("task")).splitlines()[1:]]
    assert rows == [["2", "6", "50.0%"], ["3", "6", "33.3%"], ["None", "1", "100.0%"], ["all", "13", "46.2%"]]


@pytest.mark.parametrize("count", [2, 3, 4, 30])
def test_intervals_are_those_of_scipy(count):
    stats = pytest.importorskip("scipy.stats")
    report = evaluated(range(count))
    wilson = stats.binomtest(int(report.successes.sum()), count).proportion_ci(method="wilson")
    assert report.summary()["success_interval"] == pytest.approx(list(wilson))
    low, high = report.summary()["return_interval"]
    student = stats.ttest_1samp(report.returns, 0).confidence_interval()
    assert high - low == pytest.approx(student.high - student.low, rel=0.002)
    assert f"{wilson.low:.1%} to {wilson.high:.1%}" in str(report) and f"{low:.2f} to {high:.2f}" in str(report)


def test_it_turns_into_plain_data():
    report = evaluated([*JOBS, Job(1, {"length": float("nan")}, well_paid)])
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data == report.to_dict() and data["count"] == 13
    seventh, last = data["episodes"][7], data["episodes"][-1]
    assert (seventh["seed"], seventh["task"], seventh["goal"], seventh["success"]) == (1, 3, [3, 0], False)
    assert (last["length"], last["options.length"], last["env"]) == (4, None, "well_paid")


def test_with_no_success_or_no_job_there_is_no_rate():
    with vecenv.make("CartPole-v1", 2, backend="dummy") as envs:
        report, empty = vecenv.evaluate(envs, None, np.arange(3)), vecenv.evaluate(envs, None, [])
    assert report.successes is None and "success" not in str(report) and len(report) == 3
    assert empty.to_dict()["mean_return"] is None and "all" in str(empty)


def test_it_takes_the_collectors_options():
    buffer = vecenv.ReplayBuffer(99, Errand.observation_space, Errand.action_space)
    report = evaluated(range(3), act_in_chunks, chunk=2, buffer=buffer, keep=True)
    assert [one.batch.action.tolist() for one in report.episodes] == [[2, 0], [2, 0] * 2, [2, 0] * 3]
    assert len(buffer) == 12
    with pytest.raises(TypeError, match="chunks"):
        evaluated([0], chunks=2)
    with pytest.raises(TypeError, match=r"range\(100\), got 50"):
        evaluated(50)


def test_a_bad_job_loses_no_finished_episode():
    with pytest.raises((TypeError, ValueError), match="job 5") as raised:
        evaluated([*range(5), "six", 7])
    assert raised.value.report.lengths.tolist() == [length_of(seed) for seed in range(5)]


def test_a_training_collector_beside_it_gets_the_rows_that_it_would_have():
    def rows(testing):
        with vecenv.make("CartPole-v1", 2, backend="dummy") as envs:
            buffer = vecenv.ReplayBuffer(999, envs.single_observation_space, envs.single_action_space)
            collector = vecenv.Collector(envs, None, buffer, seed=0)
            collector.collect(steps=30)
            if testing:
                evaluated(range(4), None)
            collector.collect(steps=30)
        return buffer.get(buffer.ids()).obs

    np.testing.assert_array_equal(rows(True), rows(False))


def test_actors_evaluate_alone_and_spare_the_learners_buffer():
    buffer = vecenv.ReplayBuffer(99, Errand.observation_space, Errand.action_space)
    with vecenv.Actors(Errand, 4, lambda actor: act, buffer, num_workers=2, backend="dummy") as actors:
        assert vecenv.evaluate(actors, JOBS).to_dict() == evaluated(JOBS).to_dict()
        assert actors.buffer is buffer and not len(buffer)
        assert vecenv.evaluate(actors, jobs=range(3), buffer=buffer).lengths.sum() == len(buffer) == 12
        with pytest.raises(TypeError, match="Actors keep the policy"):
            vecenv.evaluate(actors, act, JOBS)


def test_the_dataset_of_actors_records_an_evaluation(tmp_path):
    with (
        vecenv.Dataset.create(tmp_path / "data", Errand.observation_space, Errand.action_space) as data,
        vecenv.Actors(Errand, 2, lambda actor: act, data, backend="dummy") as actors,
    ):
        vecenv.evaluate(actors, range(3))
    assert len(vecenv.Dataset(tmp_path / "data")) == 12


@pytest.mark.parametrize("actors", [False, True])
def test_an_env_that_fails_loses_no_finished_episode(actors):
    envs = vecenv.Actors(Errand, 1, backend="dummy") if actors else vecenv.make(Errand, 1, backend="dummy")
    with envs, pytest.raises((ZeroDivisionError, vecenv.EnvError), match="by zero") as raised:
        vecenv.evaluate(envs, None, [0, 1, Job(2, {"task": 0})])
    assert raised.value.report.lengths.tolist() == [2, 4]

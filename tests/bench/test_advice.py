import json

import gymnasium as gym
import pytest

import vecenv
from tests.systems import WINE
from vecenv.cli import advice, main
from vecenv.cli.bench import tuning
from vecenv.cli.bench.envs import AsyncWaiting, Waiting, computing
from vecenv.cli.bench.task import Plan
from vecenv.cli.targets import Target


def sleeping(seconds=0.002):
    return Waiting(seconds, 0, 0)


def awaiting():
    return gym.wrappers.TimeLimit(AsyncWaiting(0.002, 0, 0), 5)


def whole_batch():
    return gym.make_vec("CartPole-v1", 2)


def working():
    return computing(0.002)


@pytest.mark.parametrize(
    ("env", "ending"),
    [
        (f"{__name__}:sleeping", "sleeping, num_envs=3, threaded=True)"),
        (f"{__name__}:awaiting", "awaiting, num_envs=3)"),
        ("CartPole-v1", "vecenv.make(vecenv.Batched('CartPole-v1'), num_envs=3)"),
    ],
)
@pytest.mark.slow
def test_each_shape_of_env_gets_a_line_that_works(env, ending):
    (sentence,) = advice.for_env(Target(env), 3, 0.05)
    assert sentence.endswith(ending)
    names = {"vecenv": vecenv}
    exec(sentence.rpartition(": ")[2].replace("vecenv.make", "envs = vecenv.make"), names)
    with names["envs"] as envs:
        assert len(envs.reset(seed=0)[0]) == 3


@pytest.mark.parametrize("env", [f"{__name__}:working", "Pendulum-v1", "batched:CartPole-v1"])
def test_an_env_that_computes_gets_no_advice(env):
    assert advice.for_env(Target(env), 3, 0.05) == []


def test_an_env_that_waits_is_also_tried_with_a_worker_or_a_thread_each():
    def tried(num_envs, waits):
        settings = tuning._settings(num_envs, 2, advice.Profile(blocks=waits))
        return [list(one.values())[-1] for one in settings if one["backend"] == "shmem"]

    assert tried(32, True) == [1, 2, 4, 8, 32, "shmem", True]
    assert tried(640, True) == [1, 2, 4, 8, 64, "shmem", True]
    assert tried(32, False) == [1, 2, 4, 8] and tried(3, True) == [1, 2, 3, "shmem", True]


@pytest.mark.parametrize(("step", "racing"), [(0.001, 3), (0.2, 3), (1.0, 2), (5.0, 1), (20.0, 0)])
def test_a_slow_env_gets_fewer_turns_and_contenders(step, racing):
    in_turn = {"serial": 8, "two workers": 4, "threads": 1}
    names, plan = tuning._in_time(in_turn, advice.Profile(0.1, [step], [step]), Plan(0.1, 11, 0.3, 0.02))
    assert names == list(in_turn)[3 - racing :] and plan.rounds >= 1 and (plan.rounds == 11) == (step == 0.001)
    assert sum((3 + 2 * plan.rounds) * in_turn[name] * step for name in names) < 45


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "only"), [(f"{__name__}:sleeping", "threaded=True"), (f"{__name__}:awaiting", ""), ("CartPole-v1", "batch")]
)
def test_bench_races_what_it_advises(env, only, capsys):
    assert main(f"bench {env} --num-envs 2 --seconds 0.02 --rounds 1 --json --only dummy {only}".split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert len(found["runners"]) == 1 + bool(only) and len(found["notes"]) == 1 and "Batched" not in found["make"]


@pytest.mark.skipif(WINE, reason="Wine counts no context switches, which tell that an env waits")
def test_an_env_too_slow_to_race_still_gets_its_line(monkeypatch, capsys):
    monkeypatch.setattr(tuning, "_SECONDS", 0.1)
    assert main(["bench", f"{__name__}:sleeping"]) == 0
    *_, heading, line = capsys.readouterr().out.splitlines()
    assert heading.startswith("Not measured") and line.endswith("num_envs=8, threaded=True)")


@pytest.mark.slow
def test_bench_takes_a_batch_and_says_how_to_name_one(capsys):
    assert main(["bench", f"{__name__}:whole_batch"]) == 2
    assert "Batched" in capsys.readouterr().err
    assert main(["bench", "batched:CartPole-v1", "--rounds", "1", "--json", "--only", "dummy", "peers"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["best_peer"] == "the batch by itself" and "vecenv.Batched('CartPole-v1')" in found["make"]

"""The oracle is NumPy's mean and variance of everything that was seen."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.buffers.support import POINT, assert_same
from vecenv import Normalizer, SpaceMismatch

NUMBER, IMAGE = spaces.Box(-np.inf, np.inf, (), np.float64), spaces.Box(0, 255, (2, 2), np.uint8)
SPACE = spaces.Dict(robot=spaces.Dict(joints=POINT, time=NUMBER), image=IMAGE, mission=spaces.Text(4))


def observations(rng, axes):
    robot = {"joints": rng.normal(3, 2, (*axes, 2)).astype(np.float32), "time": rng.normal(1e9, 1, axes)}
    return {"robot": robot, "image": rng.integers(0, 256, (*axes, 2, 2), np.uint8), "mission": "go"}


@settings(max_examples=25)
@given(st.lists(st.tuples(st.lists(st.integers(0, 4), max_size=3), st.booleans()), max_size=6))
def test_updates_and_merges_give_the_moments_of_all_that_was_seen(updates):
    rng, pair, seen = np.random.default_rng(0), [Normalizer(SPACE, clip=1.5) for _ in range(2)], []
    for axes, which in [*updates, ([5], False)]:
        seen.append(observations(rng, tuple(axes)))
        pair[which].update(seen[-1])
    pair[0].merge(pair[1])
    obs = observations(rng, (3, 4))
    scaled = pair[0](obs)
    assert scaled["image"] is obs["image"] and scaled["mission"] == "go"
    for key, shape in (("joints", (2,)), ("time", ())):
        every = np.concatenate([np.reshape(each["robot"][key], (-1, *shape)) for each in seen], dtype=np.float64)
        expected = ((obs["robot"][key] - every.mean(axis=0)) / every.std(axis=0)).clip(-1.5, 1.5)
        assert scaled["robot"][key].dtype == np.float32 and pair[0].state_dict()["count"] == len(every)
        np.testing.assert_allclose(scaled["robot"][key], expected, atol=1e-5)


def test_keys_choose_leaves_and_branches():
    assert list(Normalizer(SPACE, keys=["robot"]).state_dict()["mean"]) == ["robot/joints", "robot/time"]
    normalizer, obs = Normalizer(SPACE, None, ["image"]), observations(np.random.default_rng(0), (50,))
    assert_same(normalizer(obs)["image"], obs["image"].astype(np.float32))
    normalizer.update(obs)
    assert np.allclose(normalizer(obs)["image"].std(axis=0), 1) and normalizer(obs)["robot"]["time"].min() > 1e8


def test_the_state_is_plain_arrays_that_share_nothing():
    source, target, obs = Normalizer(POINT), Normalizer(POINT), np.float32([[1, 2], [3, 8]])
    source.update(obs)
    state = source.state_dict()
    figures, (name,) = (
        {"count": np.array(2.0), "mean": {"": np.array([2.0, 5])}, "var": {"": np.array([1.0, 9])}},
        state["shares"],
    )
    assert_same(state, figures | {"shares": {name: figures}})
    target.load_state_dict(state)
    state["mean"][""][:] = 99
    for each in (source, target, pickle.loads(pickle.dumps(source))):
        assert each(obs).tolist() == [[-1, -1], [1, 1]] and each([2, 5]).tolist() == [0, 0]


def test_tensors_stay_tensors():
    torch = pytest.importorskip("torch")
    normalizer, obs = Normalizer(POINT), torch.tensor([[1.0, 2], [3, 10]], requires_grad=True)
    normalizer.update(obs)
    (scaled := normalizer(obs)).sum().backward()
    assert scaled.dtype == torch.float32 and scaled.tolist() == [[-1, -1], [1, 1]]
    assert obs.grad.tolist() == [[1, 0.25]] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda each: each.load_state_dict({"count": 1, "mean": [0, 0], "var": [1, 1]}), ValueError, "by leaf name"),
        (lambda own: own.update([[1, np.nan]]), ValueError, "NaN. Nothing was changed"),
        (lambda own: own.update(np.zeros((2, 1))), SpaceMismatch, r"shape \(2,\).* found \(2, 1\)"),
        (lambda own: own(0.5), SpaceMismatch, r"shape \(2,\)"),
        (lambda own: own.merge(Normalizer(NUMBER)), ValueError, "other has a mean for the leaves"),
        (lambda own: own.load_state_dict({"weight": 1}), ValueError, "count, mean and var, got .'weight'"),
        (lambda own: Normalizer(IMAGE), ValueError, "no float leaf"),
        (lambda own: Normalizer(SPACE, keys=["mission"]), ValueError, "keys names 'mission'"),
        (lambda own: Normalizer(SPACE, keys=["rob"]), ValueError, "keys names 'rob'"),
        (lambda own: Normalizer(SPACE, keys="robot"), TypeError, "keys must be None or a list"),
        (lambda own: Normalizer(POINT, clip=0), ValueError, "clip must be above 0"),
    ],
)
def test_refusals_change_nothing(call, error, message):
    normalizer = Normalizer(POINT)
    with pytest.raises(error, match=message):
        call(normalizer)
    assert_same(normalizer.state_dict(), Normalizer(POINT).state_dict())


def reloaded(normalizer):
    fresh = Normalizer(POINT)
    fresh.load_state_dict(normalizer.state_dict())
    return fresh


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("uuumlcr"), st.integers(0, 2), st.integers(0, 2)), max_size=25))
def test_each_observation_counts_once_however_normalizers_load_copy_and_merge(calls):
    every, seen = [Normalizer(POINT) for _ in range(3)], [set(), set(), set()]
    data = np.random.default_rng(0).normal(100, 2, (len(calls), 3, 2))
    for number, (call, one, other) in enumerate(calls):
        if call == "u":
            every[one].update(data[number])
            seen[one] = seen[one] | {number}
        elif call == "m":
            every[one].merge(every[other])
            seen[one] = seen[one] | seen[other]
        elif call == "l":
            every[one].load_state_dict(every[other].state_dict())
            seen[one] = seen[other]
        else:
            every[one], seen[one] = (copy.deepcopy if call == "c" else reloaded)(every[other]), seen[other]
        state, rows = every[one].state_dict(), data[sorted(seen[one])].reshape(-1, 2)
        assert state["count"] == len(rows)
        if len(rows):
            np.testing.assert_allclose([state["mean"][""], state["var"][""]], [rows.mean(0), rows.var(0)], atol=1e-9)


def test_workers_that_load_update_and_merge_back_keep_the_state_small():
    central, workers = Normalizer(POINT), [Normalizer(POINT) for _ in range(4)]
    old = {"count": 50, "mean": {"": [1, 1]}, "var": {"": [0, 0]}}  # as saved with no shares
    for each in (central, *workers):
        each.load_state_dict(old)
    for _ in range(10):
        for worker in workers:
            worker.update(np.ones((10, 2)))
            central.merge(pickle.loads(pickle.dumps(worker)))
        for worker in workers:
            worker.load_state_dict(central.state_dict())
    assert central.state_dict()["count"] == 450 and len(central.state_dict()["shares"]) == 5


@pytest.mark.parametrize("fresh", [False, True])
def test_a_state_stays_small_and_merges_exact_with_many_contributors(fresh):
    space, rng, seen = spaces.Box(-9, 9, (50,)), np.random.default_rng(0), []
    central, workers = Normalizer(space), [Normalizer(space) for _ in range(70)]
    for _ in range(3):
        state, workers = central.state_dict(), [Normalizer(space) if fresh else each for each in workers]
        for worker in workers:
            worker.load_state_dict(state)
            seen.append(rng.normal(size=(2, 50)))
            worker.update(seen[-1])
            (sent := Normalizer(space)).load_state_dict(worker.state_dict())
            central.merge(sent)
    (loaded := Normalizer(space)).load_state_dict(central.state_dict())
    workers[0].merge(loaded)
    for state in (central.state_dict(), workers[0].state_dict()):
        assert state["count"] == 420 and len(state["shares"]) == 65
        np.testing.assert_allclose(state["var"][""], np.concatenate(seen).var(axis=0))

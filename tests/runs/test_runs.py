"""`save_run` and `load_run`."""

import random
import tracemalloc
from collections import Counter, deque
from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest
import torch

import vecenv
from tests.support import assert_same, eventually, slow, start_script


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


class Training:
    """Every part bears on the next round."""

    def __init__(self, seed, actors=False, width=8, num_envs=2, capacity=200):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout())
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4])
        options = {"backend": "dummy", "resumable": True}
        if actors:
            self.collector = envs = vecenv.Actors("CartPole-v1", num_envs, seed=seed, **options)
        else:
            self.collector = vecenv.Collector(envs := vecenv.make("CartPole-v1", num_envs, **options), seed=seed)
        spaces = envs.single_observation_space, envs.single_action_space
        self.collector.buffer = self.buffer = vecenv.ReplayBuffer(capacity, *spaces, seed=seed)
        self.normalizer, self.rng, self.noise = (
            vecenv.Normalizer(spaces[0]),
            np.random.default_rng(seed),
            torch.default_generator,
        )

    def round(self):
        lengths = self.collector.collect(steps=50).episode_lengths
        batch = self.buffer.sample(16, n_step=3)
        self.normalizer.update(batch.obs)
        loss = self.model(torch.from_numpy(self.normalizer(batch.next_obs))).square().mean() * self.rng.random()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return lengths, batch.id, batch.steps, loss.item()

    def rounds(self, count=4):
        return [self.round() for _ in range(count)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("actors", "name"), [(False, "run"), (True, "run"), (False, "run.h5")])
def test_a_loaded_run_goes_on_as_the_unbroken_one_in_any_order(tmp_path, actors, name):
    first = Training(0, actors)
    first.rounds(3)
    vecenv.save_run(tmp_path / name, **vars(first), step=3)
    expected, second = first.rounds(), Training(1, actors)
    assert vecenv.load_run(tmp_path / name, **dict(reversed(vars(second).items())), step=0) == {
        "step": 3,
        "rng": second.rng,
    }
    assert len(vecenv.ReplayBuffer.load(tmp_path / name)) == len(second.buffer) >= 150
    assert_same(second.rounds(), expected)


WRONG = {
    "model": lambda _: {"model": Training(2, width=9).model},
    "half a model": lambda run: {"model": torch.nn.Sequential(run.model[0])},
    "optimizer's class": lambda run: {"optimizer": torch.optim.SGD(run.model.parameters())},
    "optimizer's parameters": lambda _: {"optimizer": Training(2, width=9).optimizer},
    "buffer": lambda _: {"buffer": Training(2, capacity=7).buffer},
    "collector": lambda _: {"collector": Training(2, num_envs=3).collector},
    "normalizer": lambda _: {"normalizer": vecenv.Normalizer(gym.spaces.Box(0, 1, (3,)))},
    "generator": lambda _: {"rng": np.random.Generator(np.random.SFC64())},
    "swapped": lambda run: {"buffer": run.model},
    "unknown": lambda run: {"critic": run.model},
    "missing": lambda _: {"scheduler": ...},
}


@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_or_missing_part_changes_nothing(path, wrong):
    saved, untouched = Training(0), Training(1)
    expected = untouched.rounds(3)
    saved.rounds(2)
    vecenv.save_run(path, **vars(saved))
    run = Training(1)
    first = run.round()
    with torch.random.fork_rng():
        change = WRONG[wrong](run)
    with pytest.raises(ValueError, match=f"(?s){next(iter(change))}.*Nothing was loaded"):
        vecenv.load_run(path, **{name: part for name, part in (vars(run) | change).items() if part is not ...})
    assert_same([first, *run.rounds(2)], expected)


def test_a_damaged_file_changes_nothing(path):
    saved, run = Training(0), Training(1)
    saved.rounds(2)
    vecenv.save_run(path, **vars(saved))
    whole, weight = path.read_bytes(), run.model[0].weight.clone()
    at = whole.index(saved.buffer.get([50]).obs.tobytes())
    for damaged in (whole[:at] + b"oops" + whole[at + 4 :], whole[:at], b"something else"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged|not written by save_run"):
            vecenv.load_run(path, **vars(run))
        assert not len(run.buffer) and torch.equal(run.model[0].weight, weight)


@pytest.mark.filterwarnings("error", "ignore:Sparse")
def test_values_and_tensors_need_no_pickle(path):
    grid = torch.arange(6.0).reshape(2, 3)
    tensors = [grid.bfloat16().T, grid.to(torch.float8_e4m3fn), grid[0, 1], grid[:0], grid > 2, (grid * 1j).conj()]
    tensors += [grid.to_sparse(), grid.to_sparse_csr(), grid[:1, 1], torch.nn.Parameter(grid)]
    plain = {
        1: (np.arange(6, dtype=">i2")[::2], np.array(2.5), np.ones((0, 2)), np.float32(1)),
        "pickle": [None, 2**99],
    }
    others = [Counter("aab"), deque([1], 3), {"x"}, b"\0"]
    generators = {"python": random.Random(1), "legacy": np.random.RandomState(1)}
    vecenv.save_run(path, tensors=tensors, plain=plain, others=others, rng=np.random.default_rng(1), **generators)
    receivers = {"python": random.Random(2), "legacy": np.random.RandomState(2)}
    found = vecenv.load_run(path, **receivers)
    for ours, theirs in zip(found["tensors"], tensors, strict=True):
        assert (ours.dtype, ours.layout, ours.shape) == (theirs.dtype, theirs.layout, theirs.shape)
        assert ours.to_dense().tolist() == theirs.to_dense().tolist()
    assert_same([found["plain"], repr(found["others"])], [plain, repr(others)])
    assert found["rng"].random() == np.random.default_rng(1).random()
    assert all(receivers[name].random() == generators[name].random() for name in receivers)


@pytest.mark.slow
def test_jax_arrays_and_keys_need_no_pickle(path, tmp_path):
    pytest.importorskip("jax")
    source = """
        import jax, vecenv
        weights, key = jax.numpy.arange(3, dtype="bfloat16"), jax.random.key(3)
        vecenv.save_run("run", params={"w": weights}, key=key)
        found = vecenv.load_run("run")
        print(repr(found["params"]["w"]) == repr(weights), found["key"] == key)
    """
    with start_script(tmp_path, source) as script:
        out, err = script.communicate(timeout=100)
    assert out.split() == ["True", "True"], err


def test_values_that_can_change_are_filled_in_place(path):
    vecenv.save_run(path, log_alpha=torch.tensor(2.0), history={"scores": [1, 2], "mean": np.ones(2)})
    log_alpha, mean = torch.zeros((), requires_grad=True), np.zeros(2)
    history = {"mean": mean, "stale": 1}
    vecenv.load_run(path, log_alpha=log_alpha, history=history)
    assert log_alpha.item() == 2 and history == {"scores": [1, 2], "mean": mean} and mean.all()


def test_other_objects_load_only_with_allow_pickle(path):
    with pytest.warns(UserWarning, match="Fraction in share"):
        vecenv.save_run(path, share=Fraction(1, 3))
    with pytest.raises(ValueError, match="allow_pickle=True"):
        vecenv.load_run(path)
    assert vecenv.load_run(path, allow_pickle=True) == {"share": Fraction(1, 3)}


def test_a_failed_save_leaves_the_old_run(path):
    vecenv.save_run(path, step=1)
    for parts in ({}, {"models": [torch.nn.Linear(1, 1)]}, {"lines": (n for n in "ab")}, {"kind": torch.nn.Linear}):
        with pytest.raises(TypeError, match=next(iter(parts), "give the parts")):
            vecenv.save_run(path, **parts)
    assert vecenv.load_run(path) == {"step": 1} and list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_old_run_and_no_litter(tmp_path):
    (folder := tmp_path / "runs").mkdir()
    source = """
        import os, vecenv
        vecenv.save_run("runs/run", step=1)
        os.fsync = lambda _: os._exit(9)
        vecenv.save_run("runs/run", step=2)
    """
    with start_script(tmp_path, source) as script:
        script.communicate(timeout=100)
    assert script.returncode == 9 and vecenv.load_run(folder / "run") == {"step": 1}
    vecenv.save_run(folder / "run", step=3)
    assert [path.name for path in folder.iterdir()] == ["run"]


def test_a_runner_gives_the_observations_to_go_on_from(path):
    first, second = (vecenv.make("CartPole-v1", 2, backend="dummy", resumable=True) for _ in range(2))
    first.reset(seed=0)
    obs = first.step([0, 1])[0]
    vecenv.save_run(path, envs=first)
    assert_same(vecenv.load_run(path, envs=second)["envs"][0], obs)
    assert_same(second.step([1, 1])[0], first.step([1, 1])[0])


@pytest.mark.slow
def test_several_buffers_are_streamed_and_a_rollout_keeps_its_advantages(path):
    spaces = gym.spaces.Box(0, 255, (2**20,), np.uint8), gym.spaces.Discrete(2)

    def buffers():
        return {
            "a": vecenv.ReplayBuffer(40, *spaces),
            "b": vecenv.ReplayBuffer(9, *spaces),
            "c": vecenv.RolloutBuffer(*spaces),
        }

    saved, loaded = buffers(), buffers()
    for offset, buffer in enumerate(saved.values()):
        for step in range(offset, offset + 40):
            obs, next_obs = (np.full((1, 2**20), value, np.uint8) for value in (step, step + 1))
            buffer.add(obs, [0], [step], next_obs, [False], [False], extras={"value": np.ones(1)})
    saved["c"].compute_advantages(lambda batch: np.zeros(len(batch)))
    tracemalloc.start()
    try:
        vecenv.save_run(path, **saved)
        vecenv.load_run(path, **loaded)
        assert tracemalloc.get_traced_memory()[1] < 30 * 2**20
    finally:
        tracemalloc.stop()
    for name, buffer in saved.items():
        ours, theirs = loaded[name].get(buffer.ids()[-3:]), buffer.get(buffer.ids()[-3:])
        assert_same([ours.obs, ours.reward, ours.advantage], [theirs.obs, theirs.reward, theirs.advantage])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["dummy", slow("shmem")])
def test_a_background_pauses_for_a_save_and_refuses_a_load(path, backend):
    def made():
        actors = vecenv.Actors("CartPole-v1", 2, seed=0, backend=backend, resumable=True)
        spaces, limiter = (
            (actors.single_observation_space, actors.single_action_space),
            vecenv.RateLimiter(samples_per_insert=1, min_size=100),
        )
        actors.buffer = vecenv.ReplayBuffer(10_000, *spaces, limiter=limiter)
        return actors

    with made() as first, made() as second:
        with first.running():
            assert eventually(lambda: len(first.buffer) >= 100, 60)
            vecenv.save_run(path, buffer=first.buffer, actors=first)
            with pytest.raises(RuntimeError, match=r"stop\(\)"):
                vecenv.load_run(path, buffer=first.buffer, actors=first)
            held = len(first.buffer)
            while len(first.buffer) == held:
                first.buffer.sample(16)
        vecenv.load_run(path, actors=second, buffer=second.buffer)  # it would warn of another buffer
        assert 100 <= len(second.buffer) <= held


@pytest.mark.slow
def test_a_sharded_buffer_is_refused_rather_than_pickled_as_a_handle(path):
    pytest.importorskip("ray")
    from vecenv.integrations.ray import ShardedReplay

    with pytest.raises(TypeError, match="Use its own save and load"):
        vecenv.save_run(path, replay=ShardedReplay.__new__(ShardedReplay))  # it needs no cluster to be refused

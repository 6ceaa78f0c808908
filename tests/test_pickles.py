"""What release 0.1 pickled still loads. The files were written by that release, and are never made again."""

import pickle

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.support import ROOT, run_script

FOLDER = ROOT / "tests/data/pickles-0.1"
pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "1.26.1", reason="NumPy 2 wrote the arrays, which this NumPy cannot unpickle"
)
RUNNER_ERRORS = ["VecEnvError", "WorkerDied", "EnvTimeout", "SpaceMismatch", "EnvError"]


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_rows(batch):
    assert batch.obs["x"].tolist() == [[i, t] for t in range(3) for i in range(2)]
    assert batch.next_obs["text"] == ("a1", "b1", "a2", "b2", "a3", "b3")
    assert batch.reward.tolist() == [0, 0, 1, -1, 2, -2] and batch.extras["t"].tolist() == [0, 0, 1, 1, 2, 2]
    assert batch.terminated.tolist() == [False] * 4 + [True, False]


def test_a_replay_buffer():
    buffer = load("ReplayBuffer")
    assert_rows(buffer.get(buffer.ids()))
    assert type(buffer) is vecenv.ReplayBuffer and buffer.stats().beta == 0.25 and len(buffer.sample(4)) == 4


def test_a_batch():
    batch = load("Batch")
    assert_rows(batch)
    assert type(batch) is vecenv.Batch and len(batch) == 6 and repr(batch)
    assert batch.relabelled is None and batch[4:].next_obs["text"] == ("a3", "b3") and "obs" in batch.as_dict()
    assert_rows(vecenv.Batch.concatenate([batch[:2], batch[2:].map(np.copy)]))
    buffer = load("ReplayBuffer")
    assert_rows(buffer.get(buffer.extend(batch)))


def test_a_replay_buffer_of_compressed_stacks():
    buffer = load("ReplayBuffer-stacked")
    batch = buffer.sample_episodes(1)[0]
    assert batch.next_obs[:, :, 0, 0].tolist() == [[t + 1, t + 2] for t in range(5)]
    assert buffer.limiter == vecenv.RateLimiter(min_size=2)


def test_a_batch_of_sequences():
    batch = load("Batch-sequences")
    assert batch.step_id.tolist() == [[1, -1, -1], [0, 1, -1]] and batch.mask.sum() == 3
    assert vecenv.Batch.concatenate([batch, batch]).obs[1] == (("t1", None, None), ("t0", "t1", None)) * 2


def test_sb3s_replay_buffer():
    pytest.importorskip("stable_baselines3")
    buffer = load("sb3.ReplayBuffer")
    buffer.add(np.float32([[0, 0], [1, 3]]), np.float32([[0, 1], [1, 4]]), np.zeros(2, int), [0, 0], [0, 0], [{}, {}])
    batch = buffer.sample(200)
    assert buffer.full and (batch.next_observations - batch.observations).tolist() == [[0, 1]] * 200
    assert batch.observations[batch.dones[:, 0] == 1].unique(dim=0).tolist() == [[0, 2]]


def test_the_shards_stats_and_error_load_without_ray(tmp_path):
    source = f"""
        import pathlib, pickle
        sys.modules["ray"] = None
        folder = pathlib.Path({str(FOLDER)!r})
        error, stats = (pickle.loads((folder / f"{{n}}.pickle").read_bytes()) for n in ("ShardLost", "ShardedStats"))
        print(repr(error), stats.stored, stats.shards[2].stored, stats.lost)
    """
    assert run_script(tmp_path, source) == "ShardLost('text') 7 2 {1: 'text'}\n"


def test_settings():
    assert load("RateLimiter") == vecenv.RateLimiter(2, min_size=3, tolerance=500)
    assert repr(load("Prioritized")) == repr(vecenv.Prioritized(0.5, 0.25, anneal_steps=10))


def test_stats():
    replay, collected = load("ReplayStats"), load("CollectStats")
    assert (replay.capacity, replay.stored, replay.beta) == (8, 6, 0.25) and repr(replay)
    assert collected.steps == 17 and collected.episode_returns.tolist() == [8, 9] and repr(collected)


def test_what_a_policy_is_given_and_gives():
    decision, context = load("Decision"), load("Context")
    assert type(decision) is vecenv.Decision and np.array_equal(decision.extras["value"], [2, 3])
    assert context.env_ids.tolist() == [0, 1] and context.first.all()


@pytest.mark.parametrize("name", [*RUNNER_ERRORS, "NotEnoughData", "RateLimited"])
def test_errors(name):
    error = load(name)
    assert type(error) is getattr(vecenv, name) and str(error) == "text"
    assert name not in RUNNER_ERRORS or (error.env_ids, error.phase) == ([3], "step")


def test_the_error_of_a_finished_episode():
    error = load("EpisodeOver")
    assert isinstance(error, ResetNeeded) and error.env_ids == [0]


def test_classes_and_functions_by_name():
    names = load("names")
    assert len(names) == 20 and all(value is getattr(vecenv, name) for name, value in names.items())


def test_loading_needs_no_import_first(tmp_path):
    source = f"import pickle; print(pickle.load(open({str(FOLDER / 'CollectStats.pickle')!r}, 'rb')).steps)"
    assert run_script(tmp_path, source) == "17\n"

"""The settings that `vecenv bench ENV` tries."""

from vecenv.bench import env
from vecenv.bench.workloads import Straggler


def test_an_env_that_waits_is_also_tried_with_a_worker_each():
    def counts(num_envs, computing):
        return [one["num_workers"] for one in env._settings(num_envs, 2, computing) if one["backend"] == "shmem"]

    _, computing = env._costs(Straggler, 0.1)
    assert counts(32, computing) == [1, 2, 4, 8, 32] and counts(640, computing) == [1, 2, 4, 8, 64]
    assert counts(32, 1.0) == [1, 2, 4, 8] and counts(3, computing) == [1, 2, 3]

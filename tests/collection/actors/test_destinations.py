"""What goes through an actor's chunks beside the steps, and what else takes a buffer's place."""

import numpy as np
import pytest

import vecenv
from tests.collection.actors.support import fill
from tests.collection.test_jobs import Walk, by_hand, played, policy
from tests.resuming.envs import carried
from tests.support import eventually, slow


def test_priorities_come_through_chunks(actors_of):
    def decide(obs):
        return vecenv.Decision(policy(obs), priority=obs[:, 1] + 1.0)

    actors = actors_of(lambda actor: decide, Walk, backend="dummy")
    buffer = fill(actors, sampler=vecenv.Prioritized())
    actors.collect(steps=2000)
    rows = buffer.get(buffer.ids(), fields=["obs", "priority"])
    assert np.allclose(rows.priority, rows.obs[:, 1] + 1, atol=1e-4)
    fill(actors)
    with pytest.raises(ValueError, match="Prioritized"):
        actors.collect(steps=4)


@pytest.mark.parametrize("backend", ["dummy", slow("shmem")])
def test_a_dataset_takes_the_buffers_place(actors_of, tmp_path, backend):
    actors = actors_of(lambda actor: policy, Walk, backend=backend, resumable=True)
    with vecenv.Dataset.create(tmp_path / "data", Walk.observation_space, Walk.action_space) as data:
        actors.buffer = data
        episodes = [*actors.collect(episodes=6).episodes, *played(actors, range(5))]
        for episode in episodes:
            rows = data.get(episode.ids)
            assert rows.action.tolist() == by_hand(int(rows.obs[0, 0])) and (rows.env_id == episode.env_id).all()
        before = len(data)
        with actors.running():
            assert eventually(lambda: len(vecenv.Dataset(tmp_path / "data")) > before)
        carried(actors.state_dict())
    rows = (data := vecenv.Dataset(tmp_path / "data")).get(data.ids())
    assert len(data) == before + actors.poll().steps and (rows.next_obs[:, 1] == rows.obs[:, 1] + 1).all()

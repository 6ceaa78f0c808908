"""Datasets as Minari itself loads them, and back."""

import json
import signal
from functools import partial
from inspect import signature

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import vecenv
from tests.envs import Sampler
from tests.integrations.envs import Tagged
from tests.interrupts import each_interrupt
from tests.support import assert_same
from vecenv.cli import main
from vecenv.data.infos import row
from vecenv.data.layout import Layout
from vecenv.integrations.minari import from_dataset, to_dataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "env_id", "info", "next_info", "extras")
IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)


def filled(factories, policy=None, capacity=1000, amount=None, **options):
    with vecenv.DummyVectorEnv(factories) as envs:
        buffer = vecenv.ReplayBuffer(capacity, envs.single_observation_space, envs.single_action_space, **options)
        vecenv.Collector(envs, policy, buffer, seed=0).collect(**amount or {"episodes": 6})
    return buffer


def by_env(buffer):
    """Each env's rows in time order: a dataset keeps that order, but not how the envs' steps were interleaved."""
    ids = buffer.ids()
    batch = buffer.get(ids[np.argsort(buffer.get(ids).env_id, kind="stable")])
    return {name: getattr(batch, name) for name in FIELDS}


@pytest.mark.parametrize(
    "space",
    [
        IMAGE,
        spaces.Discrete(
            5, start=-2, **({"dtype": np.int8} if "dtype" in signature(spaces.Discrete).parameters else {})
        ),
        spaces.Text(6, charset="aé/ 中"),
        spaces.Tuple([spaces.MultiBinary(3), spaces.Dict(image=IMAGE, grid=spaces.MultiDiscrete([2, 3]))]),
        spaces.Dict({"cameras/left": IMAGE, "größe": spaces.Box(-1, 1, (), np.float64), ".": spaces.Text(3)}),
        spaces.Dict({1: spaces.Discrete(3), 2: spaces.Box(0, 1, (2,), np.float16)}),
    ],
    ids=["image", "discrete", "text", "tuple", "odd-keys", "integer-keys"],
)
def test_episodes_come_back_unchanged(space):
    buffer = filled([partial(Sampler, space)] * 3)
    assert to_dataset(buffer, "team/noise-v0").total_episodes == 6
    loaded = from_dataset("team/noise-v0")
    assert (loaded.observation_space, loaded.action_space, loaded.capacity) == (space, space, len(buffer))
    assert_same(by_env(loaded), by_env(buffer))
    assert len(loaded.sample_episodes(6)) == 6


@pytest.mark.parametrize("sources_deleted", [False, True])
def test_keys_come_back_from_combined_datasets(sources_deleted):
    keys = ["a/b", "a%2Fb", "%", "", ".", "50%", "%#1", "1", 1]
    space = spaces.Dict([(key, spaces.Discrete(9)) for key in keys])
    buffer = filled([partial(Sampler, space)], amount={"episodes": 1})
    minari.combine_datasets([to_dataset(buffer, name) for name in ("one-v0", "two-v0")], "both-v0")
    if sources_deleted:
        minari.delete_dataset("one-v0"), minari.delete_dataset("two-v0")
    loaded = from_dataset("both-v0")
    kept = set if gym.__version__.startswith(("1.1.", "1.2.")) else list  # with those, Minari sorts the keys
    assert kept(loaded.observation_space) == kept(keys) and len(loaded) == 2 * len(buffer)
    assert_same(loaded.get(buffer.ids()).obs, buffer.get(buffer.ids()).obs)


def test_dict_keys_keep_their_order():
    inner = spaces.Dict([(10, spaces.Discrete(4)), (9, spaces.Discrete(5)), (1, spaces.Discrete(6))])
    space = spaces.Dict([("z/z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.Discrete(3), inner]))])
    to_dataset(filled([partial(Sampler, space)]), "ordered-v0")
    loaded = from_dataset("ordered-v0")
    assert repr(loaded.observation_space) == repr(loaded.action_space) == repr(space)


def test_minari_loads_lossless_images():
    buffer = filled([partial(Sampler, IMAGE)], amount={"episodes": 1}, compress=True)
    to_dataset(buffer, "noise-v0", author="me", description="noise")
    dataset, stored = minari.load_dataset("noise-v0"), buffer.get(buffer.ids())
    assert_same(dataset[0].observations, np.concatenate([stored.obs, stored.next_obs[-1:]]))
    assert_same(dataset[0].actions, stored.action)
    assert dataset.storage.metadata["description"] == "noise"


def test_only_whole_episodes_are_written():
    # Steps 2 to 10 are kept, so episode 0 has lost its start and episode 3 has no end.
    buffer = filled([partial(Tagged, 0, 3)], capacity=9, amount={"steps": 11})
    episodes = list(to_dataset(buffer, "tagged-v0"))
    assert [e.observations.tolist() for e in episodes] == [[[0, n, t] for t in range(4)] for n in (1, 2)]
    assert [e.terminations.tolist() for e in episodes] == [[False, False, True]] * 2


class Chatty(Tagged):
    def step(self, action):
        result = super().step(action)[:4]
        info = {"t": np.int16(self.t), "goal": 7, "_goal": False, "deep/er": {"naïve": np.ones(2, np.float32) * self.t}}
        return *result, info | ({"word": f"é{self.t}"} if self.t == 2 else {})


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_infos_and_extras_come_back(data_format):
    def policy(obs):
        return vecenv.Decision(np.zeros(len(obs), int), {"value": obs[:, 2] / 2, "state": {"h": obs}})

    buffer = filled([partial(Chatty, i, 3 + i) for i in range(2)], policy, info_keys="all")
    infos = to_dataset(buffer, "chatty-v0", data_format=data_format)[0].infos
    assert infos["t"].tolist() == [0, 1, 2, 3] and infos["_t"].tolist() == [False, True, True, True]
    assert_same(by_env(from_dataset("chatty-v0")), by_env(buffer))
    other = from_dataset("chatty-v0", capacity=5, info_keys=(), sampler=vecenv.Prioritized())
    assert len(other) == 5 and other.sample(1).info == {} and other.sampler is not None


def test_infos_that_minari_cannot_hold_are_named():
    buffer = filled([partial(Tagged, 1)], info_keys=["only odd", "t"])
    with pytest.warns(UserWarning, match="left out.*only odd"):
        assert set(to_dataset(buffer, "odd-v0")[0].infos) == {"t", "_t"}


def test_a_foreign_datasets_unfinished_episodes_are_not_joined():
    flags = {"terminations": [False] * 2, "truncations": [False] * 2}
    episode = EpisodeBuffer(observations=[0, 1, 0], actions=[1, 1], rewards=[1.0, 2.0], **flags)
    both = {"observation_space": spaces.Discrete(2), "action_space": spaces.Discrete(2)}
    with pytest.warns(UserWarning, match="None"):
        minari.create_dataset_from_buffers("foreign-v0", [episode, episode], **both)
    buffer = from_dataset("foreign-v0")
    assert buffer.get(buffer.ids(), n_step=4, gamma=1).reward.tolist() == [3, 2, 3, 2]


def test_a_foreign_info_with_an_entry_for_each_step_is_that_steps():
    infos = {"success": [False, True], "deep": {"x": np.array([5, 6])}, "word": ["a", "b"], "t%2F": [0, 1, 2]}
    flags = {"terminations": [False, True], "truncations": [False] * 2}
    episode = EpisodeBuffer(observations=[0, 1, 0], actions=[1, 1], rewards=[1.0, 2.0], infos=infos, **flags)
    both = {"observation_space": spaces.Discrete(2), "action_space": spaces.Discrete(2)}
    with pytest.warns(UserWarning, match="None"):
        minari.create_dataset_from_buffers("foreign-v0", [episode], **both)
    rows = from_dataset("foreign-v0").get([0, 1])
    steps = [{"success": t == 2, "deep": {"x": 4 + t}, "word": "_ab"[t], "t%2F": t} for t in (1, 2)]
    assert [row(rows.next_info, t) for t in (0, 1)] == steps
    assert [row(rows.info, t) for t in (0, 1)] == [{"t%2F": 0}, steps[0]]


def test_refusals_leave_nothing_behind(datasets):
    buffer = filled([Tagged])
    to_dataset(buffer, "taken-v0")
    vector = vecenv.ReplayBuffer(1, IMAGE, IMAGE, reward_space=spaces.Box(0, 1, (2,)))
    nul = vecenv.ReplayBuffer(1, spaces.Text(3), spaces.Discrete(2))
    nul.add(("a",), [0], [0.0], ("a\0b",), [True], [False])
    for error, message, call in [
        (ValueError, "'taken-v0' already exists", lambda: to_dataset(buffer, "taken-v0")),
        (ValueError, "looks like 'name-v0'", lambda: to_dataset(buffer, "no-version")),
        (ValueError, "at least two characters.*'u/dmc-v0'", lambda: to_dataset(buffer, "u/dmc-v0")),
        (ValueError, r"reward_space has shape \(2,\)", lambda: to_dataset(vector, "vector-v0")),
        (ValueError, "looks like 'name-v0'", lambda: to_dataset(buffer, "../outside-v0")),
        (TypeError, "must be a vecenv.ReplayBuffer", lambda: to_dataset([], "new-v0")),
        (TypeError, "auther", lambda: to_dataset(buffer, "new-v0", auther="me")),
        (ValueError, "whole episode", lambda: to_dataset(filled([Tagged], amount={"steps": 2}), "new-v0")),
        (ValueError, "NULL", lambda: to_dataset(nul, "new-v0")),
        (FileNotFoundError, "no Minari dataset 'new-v0'", lambda: from_dataset("new-v0")),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.raises(ValueError, match="cannot store the observation space at 'list'"):
        to_dataset(filled([partial(Sampler, spaces.Dict(list=spaces.Sequence(spaces.Discrete(2))))]), "new-v0")
    assert [path.name for path in datasets.iterdir()] == ["taken-v0"] and len(from_dataset("taken-v0")) == len(buffer)


def test_ctrl_c_is_raised_and_leaves_a_whole_dataset_or_none(datasets):
    buffer = filled([Tagged], amount={"episodes": 2})
    for ctrl_c in each_interrupt(every=29, within="weakref.py"):  # h5py's registry, whose callbacks cannot raise
        with ctrl_c:
            to_dataset(buffer, f"try{ctrl_c.point}-v0")
    assert {len(from_dataset(path.name)) for path in datasets.iterdir()} == {len(buffer)}


def test_collect_writes_a_dataset(capfd):
    command = ["collect", "CartPole-v1", "--episodes", "5", "--num-envs", "2", "--minari", "pole-v0", "--json"]
    assert main(command) == 0
    reported = json.loads(capfd.readouterr().out)["episode_returns"]
    assert sorted(episode.rewards.sum() for episode in minari.load_dataset("pole-v0")) == sorted(reported)
    assert main(command) == 2 and "already exists" in capfd.readouterr().err


def lists():
    return Sampler(spaces.Sequence(spaces.Discrete(2)))


def press_ctrl_c(obs):
    signal.raise_signal(signal.SIGINT)


def test_collect_refuses_a_space_before_it_collects(capsys):
    assert main(f"collect {__name__}:lists --episodes 1 --backend dummy --minari lists-v0".split()) == 2
    [message] = capsys.readouterr().err.splitlines()  # no progress bar
    assert "cannot store the observation space" in message


def test_collect_reports_when_it_is_stopped_before_an_episode_ends(capfd):
    line = f"collect CartPole-v1 --episodes 1 --backend dummy --policy {__name__}:press_ctrl_c --minari none-v0 --json"
    assert main(line.split()) == 130
    out, err = capfd.readouterr()
    assert (json.loads(out)["interrupted"], json.loads(out)["minari"]) == ("SIGINT", None) and "not written" in err


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_dataset_goes_out_and_comes_back(tmp_path, data_format):
    space = spaces.Dict({"cameras/left": IMAGE, 1: spaces.Tuple([spaces.Text(4), spaces.Discrete(3)])}, seed=0)
    with vecenv.Dataset.create(tmp_path / "out", space, spaces.Discrete(9), info_keys="all") as data:
        for length in (1, 4):
            obs, times = Layout(space).stack([space.sample() for _ in range(length + 1)]), np.arange(length + 1)
            info = {
                "t": times,
                "a.b/c": {"grid": np.ones((length + 1, 2, 2), np.int8)},
                "late": times,
                "_late": times > 2,
            }
            data.add_episode(obs, times[1:], times[1:], length > 1, info=info, extras={"v": times[1:] / 2}, seed=length)
    to_dataset(data, "folder-v0", data_format=data_format)
    loaded = from_dataset("folder-v0", tmp_path / "in")
    assert [(each.seed, each.terminated) for each in loaded.records()] == [(1, False), (4, True)]
    assert_same(by_env(loaded), by_env(data))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("folder", [False, True])
def test_a_foreign_episode_with_flags_in_the_middle_and_odd_infos(tmp_path, data_format, folder):
    infos = {"steps": {"qpos": np.ones((3, 2))}, "all": np.ones((4, 2))} if data_format == "hdf5" else {}
    flags = {"terminations": [True, False, False], "truncations": [False] * 3}
    episode = EpisodeBuffer(observations=[0, 1, 2, 3], actions=[1, 1, 0], rewards=[1.0, 2, 3], infos=infos, **flags)
    both = {"observation_space": spaces.Discrete(4), "action_space": spaces.Discrete(2), "data_format": data_format}
    with pytest.warns(UserWarning, match="None"):
        minari.create_dataset_from_buffers("foreign-v0", [episode], **both)
    loaded = from_dataset("foreign-v0", tmp_path / "in" if folder else None)
    rows = loaded.get(loaded.ids(), n_step=3, gamma=1)
    assert rows.reward.tolist() == [1, 5, 3] and rows.next_obs.tolist() == [1, 3, 3] and len(loaded.episodes()) == 1
    assert not infos or (rows.info["_steps"].tolist(), rows.next_info["_steps"].all()) == ([False, True, True], True)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_infos_that_differ_between_episodes_survive_combining(tmp_path, data_format):
    infos = [
        {"a/b": [0, 1, 2], "done?": [False, False, True], "name": ["", "x", "é"]},
        {"": {"%2F": np.eye(3), 7: np.arange(3, dtype=np.uint8)}, "image": np.ones((3, 32, 32, 3), np.uint8)},
        None,
    ]
    with vecenv.Dataset.create(tmp_path / "out", spaces.Discrete(3), spaces.Discrete(2)) as data:
        for info in infos:
            data.add_episode([0, 1, 2], [0, 1], info=info)
    sources = [to_dataset(data, name, data_format=data_format) for name in ("one-v0", "two-v0")]
    if data_format == "hdf5":  # in the others, Minari cannot read what it has combined
        sources += [both := minari.combine_datasets(sources, "both-v0"), minari.combine_datasets([both], "again-v0")]
    for source in sources:
        rows, expected = from_dataset(source.id).get(range(6)), data.get(range(6))
        assert_same([row(rows.next_info, t) for t in range(6)], [row(expected.next_info, t) for t in range(6)])

"""Random actions are legal, wherever the env gives its mask."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import TaxiEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

import vecenv
from tests.integrations.teams import Skirmish
from vecenv.collection.random_actions import RandomActions
from vecenv.data.layout import Layout
from vecenv.integrations.pettingzoo import Team

SOME = np.array([0, 1, 0, 1, 1], np.int8)


class Masked(gym.Env):
    observation_space = spaces.Discrete(2)

    def __init__(self, space, mask):
        self.action_space, self.mask = space, mask

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": self.mask}

    def step(self, action):
        return 0, 0.0, False, False, {"action_mask": self.mask}


def buffer_for(envs, **options):
    both = envs.single_observation_space, envs.single_action_space
    return vecenv.ReplayBuffer(9999, *both, reward_space=envs.single_reward_space, **options)


def played(factory, steps=200, num_envs=2, info_keys=(), **options):
    with vecenv.make(factory, num_envs, **{"backend": "dummy"} | options) as envs:
        buffer = buffer_for(envs, info_keys=info_keys)
        vecenv.Collector(envs, buffer=buffer, seed=0).collect(steps=steps)
    return buffer.get(buffer.ids())


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (spaces.Discrete(5, start=-1), SOME, {(0,), (2,), (3,)}),
        (spaces.Discrete(5), SOME.astype(bool).tolist(), {(1,), (3,), (4,)}),
        (spaces.Discrete(2), np.zeros(2), {(0,), (1,)}),
        (spaces.MultiDiscrete([2, 3]), SOME, {(1, 1), (1, 2)}),
        (spaces.MultiDiscrete([2, 3]), (SOME[:2], SOME[2:]), {(1, 1), (1, 2)}),
        (spaces.MultiBinary(3), np.array([0, 1, 2], np.int8), {(0, 1, 0), (0, 1, 1)}),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), {"b": SOME[:2]}, {(0, 1), (1, 1)}),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), (SOME[:2], SOME[2:]), {(1, 1), (1, 2)}),
    ],
)
def test_every_legal_action_is_drawn_about_equally_and_no_other(space, mask, legal):
    actions = np.column_stack(Layout(space).flatten(played(partial(Masked, space, mask), 600, 20).action))
    drawn, counts = np.unique(actions, axis=0, return_counts=True)
    assert set(map(tuple, drawn.tolist())) == legal and counts.min() > 0.8 * counts.mean()


@pytest.mark.parametrize("mask", [np.ones(4), np.array([0, -np.inf, 0]), "all"])
def test_a_mask_that_does_not_fit_is_refused(mask):
    with pytest.raises(vecenv.SpaceMismatch, match="info/action_mask.*3 options.*pass a policy"):
        played(partial(Masked, spaces.Discrete(3), mask))


def taxi():
    return gym.wrappers.TimeLimit(TaxiEnv(), 7)


def assert_legal_in_taxi(rows):
    rules = TaxiEnv()
    assert all(rules.action_mask(state)[action] for state, action in zip(rows.obs, rows.action, strict=True))


def test_an_envs_legal_moves_depend_on_neither_the_mode_nor_the_other_envs():
    runs = [
        played(taxi, 40 * count, count, autoreset_mode=mode)
        for count, mode in [(1, "NextStep"), (2, "SameStep"), (3, "Disabled")]
    ]
    for rows in runs:
        assert_legal_in_taxi(rows)
        assert rows.action[rows.env_id == 0][:35].tolist() == runs[0].action[:35].tolist()


def test_actors_obey_a_mask_in_an_info_that_is_not_stored():
    with vecenv.Actors(taxi, 2, backend="dummy", seed=0) as actors:
        actors.buffer = buffer = buffer_for(actors)
        actors.collect(steps=100)
    assert_legal_in_taxi(buffer.get(buffer.ids()))


@pytest.mark.slow
def test_a_resumed_collector_goes_on_with_the_same_legal_moves():
    def collector(seed):
        envs = vecenv.make(taxi, 4, backend="dummy", resumable=True)
        return vecenv.Collector(envs, buffer=buffer_for(envs), seed=seed)

    first, second = collector(0), collector(1)
    first.collect(steps=12)
    second.buffer.load_state_dict(first.buffer.state_dict())
    second.load_state_dict(first.state_dict())
    for one in (first, second):
        one.collect(steps=60)
    rows, again = (one.buffer.get(one.buffer.ids()) for one in (first, second))
    assert_legal_in_taxi(again)
    assert rows.action.tolist() == again.action.tolist()


def test_a_stream_saved_by_0_2_goes_on():
    first, second = (RandomActions(Layout(spaces.Discrete(99)), 1, seed) for seed in (0, 1))
    first(ids := np.arange(1))
    second.load(0, {key: first.saved(0)[key] for key in ("used", "rng")})
    assert [first(ids).item() for _ in range(9)] == [second(ids).item() for _ in range(9)]


def test_no_game_of_tic_tac_toe_ends_on_an_illegal_move():
    from pettingzoo.classic import tictactoe_v3

    rows = played(lambda: Team(turn_based_aec_to_parallel(tictactoe_v3.env())), 120)
    legal = np.take_along_axis(rows.obs["obs"]["action_mask"], rows.action[..., None], -1)[..., 0]
    assert legal[rows.obs["acts"]].all() and rows.terminated.sum() > 10 and not rows.reward.sum(1).any()


class Differing(Skirmish):
    def action_space(self, agent):
        return spaces.Discrete(3)


@pytest.mark.parametrize(
    "game", [Skirmish, partial(Skirmish, nested=True), partial(Differing, differing=True)], ids=["info", "obs", "named"]
)
def test_each_agent_obeys_its_own_mask(game):
    rows = played(lambda: Team(game(), state=True))
    actions = np.column_stack(list(rows.action.values())) if isinstance(rows.action, dict) else rows.action
    forbidden = (np.arange(3) + rows.obs["state"][:, 1:]) % 3
    assert (actions != forbidden)[rows.obs["alive"]].all()


class Clock(spaces.Discrete):
    def sample(self):
        assert self.agent in self.game.agents
        return self.game.t


class Clocked(Skirmish):
    def action_space(self, agent):
        space = Clock(9)
        space.game, space.agent = self, agent
        return space

    def results(self):
        return *super().results()[:2], {}


@pytest.mark.parametrize(("backend", "differing"), [("shmem", False), ("dummy", True)])
def test_a_team_keeps_its_agents_own_sample(backend, differing):
    rows = played(lambda: Team(Clocked(differing=differing), state=True), 20, backend=backend)
    actions = np.column_stack(list(rows.action.values())) if differing else rows.action
    assert (actions == rows.obs["state"][:, 1:])[rows.obs["alive"]].all()

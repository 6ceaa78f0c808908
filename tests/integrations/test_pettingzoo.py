"""`Team`, with the plain PettingZoo env as the oracle."""

import importlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import iterate
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

import vecenv
from tests.integrations.teams import Skirmish
from tests.support import assert_equals_loop, assert_same
from vecenv.integrations.pettingzoo import Team


def mpe(name, maker="parallel_env", **kwargs):
    """Imported late, since PettingZoo's oldest release is tested without it."""
    return getattr(importlib.import_module(f"mpe2.{name}"), maker)(**kwargs)


GAMES = {
    "spread": partial(mpe, "simple_spread_v4", max_cycles=4),
    "continuous": partial(mpe, "simple_spread_v4", max_cycles=4, continuous_actions=True),
    "speaker": partial(mpe, "simple_speaker_listener_v4", max_cycles=4),
    "deaths": Skirmish,
    "births": partial(Skirmish, (2, 3, 4), (0, 0, 2), nested=True),
    "differing": partial(Skirmish, differing=True, nested=True),
}


def part_of(batch, row):
    return {key: part[row] for key, part in batch.items()} if isinstance(batch, dict) else batch[row]


def assert_shows(team, observation, plain, obs, terminations=None, truncations=None):
    assert observation in team.observation_space
    assert_same(observation["state"], plain.state())
    for row, agent in enumerate(plain.possible_agents):
        by_name = isinstance(team.action_space, spaces.Dict)
        own = observation["obs"][agent] if by_name else part_of(observation["obs"], row)
        if agent in obs:
            assert_same(own, obs[agent])
        else:
            assert not any(map(np.any, own.values() if isinstance(own, dict) else [own]))
        assert observation["alive"][row] == (agent in plain.agents)
        assert observation["terminated"][row] == (terminations or {}).get(agent, False)
        assert observation["truncated"][row] == (truncations or {}).get(agent, False)


@pytest.mark.parametrize("game", GAMES)
def test_a_team_equals_the_plain_env(game):
    team, plain = Team(GAMES[game](), state=True), GAMES[game]()
    agents = plain.possible_agents
    assert isinstance(team.action_space, spaces.Dict) == (game in ("speaker", "differing"))
    team.action_space.seed(0)
    for seed in range(2):
        (observation, info), (obs, infos) = team.reset(seed=seed), plain.reset(seed=seed)
        assert_shows(team, observation, plain, obs), assert_same(info, infos)
        while plain.agents:
            action = team.action_space.sample()
            by_name = action if isinstance(action, dict) else dict(zip(agents, action, strict=True))
            observation, reward, terminated, truncated, info = team.step(action)
            obs, rewards, terminations, truncations, infos = plain.step({one: by_name[one] for one in plain.agents})
            assert_shows(team, observation, plain, obs, terminations, truncations), assert_same(info, infos)
            assert reward.tolist() == [rewards.get(agent, 0) for agent in agents]
            assert (terminated or truncated) == (not plain.agents)
    with pytest.raises(gym.error.ResetNeeded):
        team.step(action)


@pytest.mark.parametrize(
    ("lifetimes", "flags"), [((2, 1), (True, False)), ((1, 2), (False, True)), ((2, 2), (False, True))]
)
def test_the_last_agents_decide_how_the_episode_ends(lifetimes, flags):
    team = Team(Skirmish(lifetimes))
    assert "state" not in team.reset()[0]
    assert [team.step([0, 0])[2:4] for _ in range(2)] == [(False, False), flags]


@pytest.mark.parametrize("game", ["births", "differing"])
def test_teams_in_a_runner(build, game):
    factories = [lambda make=GAMES[game]: Team(make(), state=True)] * 3
    assert_equals_loop(build("shmem", factories, autoreset_mode="SameStep"), factories, 10)


def test_masks_infos_and_rewards_reach_the_policy_and_a_checkpoint(tmp_path):
    envs = vecenv.make(lambda: Team(Skirmish(nested=True)), 2, backend="dummy")

    def legal(obs, context):
        assert_same(context.info["unit_10"]["action_mask"], obs["obs"]["action_mask"][:, 1])
        return obs["obs"]["action_mask"].argmax(-1)

    spaces_ = envs.single_observation_space, envs.single_action_space
    buffer = vecenv.ReplayBuffer(99, *spaces_, reward_space=envs.single_reward_space, info_keys="all")
    stats = vecenv.Collector(envs, legal, buffer, pass_context=True).collect(episodes=2)
    assert stats.episode_returns.tolist() == [[3.125, 50.125, 66.125]] * 2
    buffer.save(tmp_path / "teams.npz")
    rows = vecenv.ReplayBuffer.load(tmp_path / "teams.npz").get([0, 2, 4, 6])
    assert rows.obs["alive"].tolist() == [[1, 1, 1], [1, 1, 1], [0, 1, 1], [0, 1, 0]]
    assert rows.next_info["unit_10"]["t"].tolist() == [1, 2, 3, 4] and rows.reward[3].tolist() == [0, 14, 0]


def test_a_runner_reaches_the_inner_env():
    envs = vecenv.make(lambda: Team(Skirmish()), 2, backend="dummy", wrappers=[gym.wrappers.OrderEnforcing])
    envs.set_attr("lifetimes", (1, 1, 1), broadcast=True)
    envs.reset(seed=4, options={"map": 2})
    assert envs.get_attr("reset_with")[1] == (5, {"map": 2}) and envs.render() == ("step 0",) * 2
    assert envs.step(np.zeros((2, 3), int))[3].all() and not envs.has_attr("nothing")


@pytest.mark.parametrize(
    "space", [spaces.Box(1, 2, (2,)), spaces.Discrete(2, start=5), spaces.MultiDiscrete([2, 2], start=[-9, 3])]
)
def test_the_space_holds_an_absent_agents_zeros(space):
    game = Skirmish()
    game.observation_space = lambda agent: space
    stacked = Team(game).observation_space["obs"]
    assert np.stack([space.sample(), space.sample(), space.sample() * 0]) in stacked


def test_a_turn_based_game_by_the_line_that_the_error_gives():
    from pettingzoo.classic import tictactoe_v3

    with pytest.raises(TypeError, match=r"AEC env.*turn_based_aec_to_parallel\(env\)"):
        Team(tictactoe_v3.env())
    envs = vecenv.make(lambda: Team(turn_based_aec_to_parallel(tictactoe_v3.env())), backend="dummy")
    stats = vecenv.Collector(envs, lambda obs: obs["obs"]["action_mask"].argmax(-1)).collect(episodes=2)
    assert stats.episode_returns.tolist() == [[1, -1]] * 2 and stats.episode_lengths.tolist() == [7, 7]


def test_only_the_player_to_move_acts():
    from pettingzoo.classic import tictactoe_v3
    from pettingzoo.utils import BaseParallelWrapper

    team = Team(BaseParallelWrapper(turn_based_aec_to_parallel(tictactoe_v3.env())))
    seen = [team.reset()[0], *(team.step([cell, cell])[0] for cell in (0, 3, 1, 4, 2))]
    assert [obs["acts"].tolist() for obs in seen] == [[1, 0], [0, 1], [1, 0], [0, 1], [1, 0], [0, 0]]
    assert [obs["alive"].tolist() for obs in seen] == [[1, 1]] * 5 + [[0, 0]]
    assert all(obs in team.observation_space for obs in seen)


class Altered(Skirmish):
    """Its observations are samples of `space`, and `pay(i)` is agent i's reward. Nobody is flagged unless `flags`."""

    def __init__(self, space=None, pay=float, flags=True, **options):
        super().__init__(**options)
        self.space, self.pay, self.flags = space or spaces.Discrete(2), pay, flags

    def observation_space(self, agent):
        return self.space

    def results(self):
        present, obs, infos = super().results()
        self.shown = {agent: self.space.sample() for agent in obs}
        return present, self.shown, infos

    def step(self, actions):
        obs, _, terminations, truncations, infos = super().step(actions)
        rewards = {agent: self.pay(self.possible_agents.index(agent)) for agent in obs}
        return obs, rewards, *((terminations, truncations) if self.flags else ({}, {})), infos


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5, min_length=2),
        spaces.Sequence(spaces.Discrete(3)),
        spaces.Sequence(spaces.Box(1, 2, (2,)), stack=True),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        spaces.Dict(say=spaces.Text(3), at=spaces.Tuple([spaces.MultiDiscrete([2], np.int8, start=[4])])),
    ],
    ids=["text", "sequence", "stacked", "graph", "one-of", "nested"],
)
def test_an_absent_agent_fits_any_observation_space(space):
    team = Team(game := Altered(space))
    team.reset()
    for _ in range(4):
        obs = team.step([0, 0, 0])[0]
        assert obs in team.observation_space
    assert_same(list(iterate(team.observation_space["obs"], obs["obs"]))[1], game.shown["unit_10"])
    envs = vecenv.make(lambda: Team(Altered(space)), backend="dummy")
    buffer = vecenv.ReplayBuffer(9, team.observation_space, team.action_space, reward_space=team.reward_space)
    assert vecenv.Collector(envs, buffer=buffer).collect(episodes=2).steps == len(buffer) == 8


@pytest.mark.parametrize(
    ("declared", "pay", "third"),
    [
        (None, lambda i: np.array([i + 1.0]), [0, 2, 3]),
        (lambda i: spaces.Box(0, 9, (1,)), lambda i: np.array([i + 1.0]), [[0], [2], [3]]),
        (lambda i: spaces.Box(0, 9, (2,)), lambda i: [i, 7], [[0, 0], [1, 7], [2, 7]]),
        (lambda i: spaces.Box(0, 9, (i + 1,)), lambda i: np.ones(i + 1), [[0, 0, 0], [1, 1, 0], [1, 1, 1]]),
        (
            lambda i: spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 9, ())),
            lambda i: {"b": 7, "a": i},
            [[0, 0], [1, 7], [2, 7]],
        ),
    ],
    ids=["undeclared", "one", "two", "differing", "nested"],
)
def test_an_absent_agent_fits_any_reward_space(declared, pay, third):
    def team():
        game = Altered(pay=pay)
        if declared:
            game.reward_space = lambda agent: declared(game.possible_agents.index(agent))
        return Team(game)

    envs = vecenv.make(team, backend="dummy")
    buffer = vecenv.ReplayBuffer(
        9, envs.single_observation_space, envs.single_action_space, reward_space=team().reward_space
    )
    vecenv.Collector(envs, buffer=buffer).collect(episodes=1)
    assert buffer.get([2]).reward.tolist() == [third]


def test_a_reward_of_another_shape_must_be_declared():
    team = Team(Altered(pay=lambda i: [i, i]))
    team.reset()
    with pytest.raises(vecenv.SpaceMismatch, match=r"reward of 'unit_9'.*reward_space="):
        team.step([0, 0, 0])
    team = Team(team.env, reward_space=spaces.Box(0, 9, (2,)))
    team.reset()
    assert team.step([0, 0, 0])[1].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_an_agent_that_leaves_with_no_flag_has_terminated():
    team = Team(Altered(flags=False, lifetimes=(1, 3)))
    team.reset()
    assert [team.step([0, 0])[0]["terminated"].tolist() for _ in range(3)] == [[1, 0], [0, 0], [0, 1]]


def test_targets_stop_where_an_agent_leaves():
    """Each is paid 1 a step. Agent 0 terminates after 2 steps, 1 is truncated after 3, and 2 terminates after 5."""
    envs = vecenv.make(lambda: Team(Altered(pay=lambda i: 1.0, lifetimes=(2, 3, 5))), backend="dummy")
    both = envs.single_observation_space, envs.single_action_space
    rollout = vecenv.RolloutBuffer(*both, reward_space=envs.single_reward_space)
    decision = vecenv.Decision(np.zeros((1, 3), int), {"value": np.full((1, 3), 10.0)})
    vecenv.Collector(envs, lambda obs: decision, rollout).collect(episodes=1)
    rollout.compute_advantages(lambda batch: np.full((len(batch), 3), 10.0), gamma=1, gae_lambda=1)
    rows = rollout.get(rollout.ids())
    targets = [rows.value_target[rows.obs["alive"][:, i], i].tolist() for i in range(3)]
    assert targets == [[2, 1], [13, 12, 11], [5, 4, 3, 2, 1]]
    batch = rollout.get(rollout.ids(), n_step=4, gamma=1)
    target = batch.reward + batch.discount[:, None] * ~batch.next_obs["terminated"] * 10  # the manual's
    assert target[:2, 0].tolist() == [2, 1] and target[:3, 1].tolist() == [12, 11, 11]


def test_a_step_is_linear_in_the_number_of_agents():
    class Name(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            return str.__eq__(self, other)

    game = Skirmish([2] * 200)
    game.possible_agents = list(map(Name, game.possible_agents))
    team = Team(game)
    results = game.reset()
    game.step = lambda actions: (results[0], dict.fromkeys(actions, 1.0), {}, {}, {})
    team.reset()
    Name.comparisons = 0
    assert team.step([0] * 200)[0]["alive"].all() and Name.comparisons <= 200


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Skirmish, r"PettingZoo parallel env.*`Team\(env\)`"),
        (partial(mpe, "simple_spread_v4", "env"), r"AEC.*module.parallel_env\(\)"),
    ],
)
def test_an_env_without_a_team_is_told_the_line(factory, message):
    with pytest.raises(TypeError, match=f"{message}.*from vecenv.integrations.pettingzoo import Team"):
        vecenv.make(factory, backend="dummy")


def test_mistakes():
    with pytest.raises(TypeError, match="ParallelEnv"):
        Team(Skirmish)
    game = Skirmish()
    del game.state_space
    with pytest.raises(ValueError, match="state=True.*state_space"):
        Team(game, state=True)
    team, game.differing = Team(game), True
    with pytest.raises(vecenv.SpaceMismatch, match=r"observation of 'unit_10'.*\(3,\).*\(4,\)"):
        team.reset()
    game.possible_agents = ["ghost"]
    with pytest.raises(vecenv.SpaceMismatch, match="'ghost'.*possible_agents"):
        team.reset()
    game.possible_agents = []
    with pytest.raises(ValueError, match="no possible_agents"):
        Team(game)


def test_an_observation_of_one_number_that_is_never_zero_keeps_its_shape():
    class Scalars(Skirmish):
        def observation_space(self, agent):
            return gym.spaces.Box(1, 2, ())

        def results(self):
            present, obs, infos = super().results()
            return present, dict.fromkeys(obs, np.float32(1.5)), infos

    assert Team(Scalars()).reset()[0]["obs"].tolist() == [1.5] * 3


def test_who_acts_is_known_through_supersuits_wrappers():
    import supersuit
    from pettingzoo.classic import tictactoe_v3
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    team = Team(supersuit.clip_reward_v0(turn_based_aec_to_parallel(tictactoe_v3.env())))
    assert team.reset()[0]["acts"].tolist() == [True, False]
    assert team.step(np.array([4, 0]))[0]["acts"].tolist() == [False, True]

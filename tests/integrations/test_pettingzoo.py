"""`Team`, with the plain PettingZoo env as the oracle."""

import importlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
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


@pytest.mark.parametrize("game", ["spread", "differing"])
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

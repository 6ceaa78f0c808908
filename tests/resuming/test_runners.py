import contextlib
import copy
import os
import time
import warnings
from collections import Counter
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import vecenv
from tests.envs import Sampler
from tests.resuming.envs import Fragile, Lives, Saving, Simulated, Walk, Wild, carried
from tests.support import MODES, assert_same, eventually, slow
from tests.support import alive as is_alive
from tests.systems import KILL
from vecenv.resume import journal

NEXT, SAME, DISABLED = MODES
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ON_RAY = pytest.param("ray", SAME, marks=pytest.mark.xdist_group("ray"))


def play(envs, steps, seed=0):
    """The results of some steps, without the infos' clock readings."""
    envs.action_space.seed(seed)
    results = []
    for _ in range(steps):
        *result, info = envs.step(envs.action_space.sample())
        results += [result, info.get("final_obs"), info.get("episode", {}).get("r")]
        if envs.autoreset_mode is DISABLED and (done := result[2] | result[3]).any():
            results.append(envs.reset(options={"reset_mask": done})[0])
    return results


def assert_goes_on(first, second, steps=30):
    obs, info = second.load_state_dict(carried(first.state_dict()))
    assert info["resumed"].all()
    assert_same(play(second, steps, 1), play(first, steps, 1))
    return obs


@pytest.fixture
def local(build):
    return lambda factory, count=3, **options: build("dummy", [factory] * count, **{"resumable": True} | options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env", [Walk, Simulated])
def test_a_run_goes_on_from_every_step(local, env, mode):
    unbroken, stopped = local(env, autoreset_mode=mode), local(env, autoreset_mode=mode)
    assert_same(stopped.reset(seed=3, options={"offset": 9}), unbroken.reset(seed=3, options={"offset": 9}))
    for step in range(25):
        state, stopped = carried(stopped.state_dict()), local(env, autoreset_mode=mode)
        stopped.load_state_dict(state)
        assert_same(play(stopped, 1, step), play(unbroken, 1, step))


@pytest.mark.slow
def test_a_state_moves_between_backends_and_numbers_of_workers(build, backend):
    first = build(backend, [Walk] * 5, resumable=True)
    first.reset()
    last = play(first, 11)[-3][0]
    second = build("shmem", [Walk] * 5, resumable=True, num_workers=3)
    assert_same(assert_goes_on(first, second), last)
    assert_goes_on(second, first)


def test_the_first_episode_has_the_seed_given_and_no_seed_repeats(local):
    envs, plain = local(partial(Walk, 1.0), autoreset_mode=SAME), local(Walk, resumable=False)
    assert_same(envs.reset(seed=7), plain.reset(seed=7))
    starts = np.array([result[0][:, 2] for result in play(envs, 300)[::3]])
    assert len(np.unique(starts)) == starts.size


def test_attributes_calls_and_options_come_back_in_their_places(local):
    first, second = local(partial(Walk, 0.08)), local(partial(Walk, 0.08))
    first.call("level_up")
    first.reset(seed=0)
    first.set_reset_options([{"offset": np.float32(i)} for i in range(3)])
    for turn in range(6):
        play(first, 4, turn)
        first.set_attr("wind", [turn, -turn], env_ids=[0, 2])
        first.call_at([turn % 3], "push", by=turn)
        first.call("level_up")
    second.call("level_up")  # as the script did at its start. The state has that call too
    assert_goes_on(first, second, 60)
    assert second.get_attr("level") == (7, 7, 7)


def test_subsets_and_first_ready_steps_are_kept(build):
    first, second = (build(name, [Walk] * 4, resumable=True) for name in ("subproc", "dummy"))
    first.reset(seed=0)
    first.step([np.ones(2), np.ones(2, np.float32)], env_ids=[3, 0])
    first.send(np.full((2, 2), 0.5), [1, 3])
    with pytest.raises(gym.error.AlreadyPendingCallError, match="state_dict.*in flight"):
        first.state_dict()
    first.recv()
    assert_goes_on(first, second)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([spaces.Text(4), spaces.Box(0, 1, (2, 2))])),
        spaces.Sequence(spaces.Discrete(3)),
        spaces.MultiBinary(3),
    ],
)
def test_any_space_comes_back_with_the_same_types(local, space):
    first, second = local(partial(Sampler, space)), local(partial(Sampler, space))
    first.reset(seed=1)
    play(first, 6)
    second.load_state_dict(carried(first.state_dict()))
    for ours, theirs in zip(second.get_attr("actions"), first.get_attr("actions"), strict=True):
        assert_same(ours, theirs[len(theirs) - len(ours) :])
    assert_same(play(second, 9), play(first, 9))


def _atari():
    import ale_py  # noqa: F401

    env = gym.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.25, max_episode_steps=190)
    return wrappers.FrameStackObservation(wrappers.RecordEpisodeStatistics(wrappers.AtariPreprocessing(env)), 4)


def _minigrid():
    import minigrid  # noqa: F401

    return gym.make("MiniGrid-Dynamic-Obstacles-6x6-v0")


REAL = {
    "cartpole": ("gymnasium", partial(gym.make, "CartPole-v1")),
    "mujoco": ("mujoco", partial(gym.make, "Hopper-v5", max_episode_steps=30)),
    "atari": ("ale_py", _atari),
    "minigrid": ("minigrid", _minigrid),
}


@pytest.mark.parametrize(("name", "mode"), [slow(name, mode) for name in REAL for mode in MODES])
def test_real_envs_give_the_same_rows_on_another_backend(build, name, mode):
    pytest.importorskip(REAL[name][0])
    options = {"resumable": True, "autoreset_mode": mode}
    first, second = (build(kind, [REAL[name][1]] * 2, num_workers=1, **options) for kind in ("dummy", "shmem"))
    first.reset(seed=0)
    assert any((result[2] | result[3]).any() for result in play(first, 55) if isinstance(result, list))
    assert_goes_on(first, second, 45)


# State beyond seeds and actions


def _normalised():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Walk()))


def _stacked_saving():
    return wrappers.FrameStackObservation(
        wrappers.TimeLimit(wrappers.TransformObservation(Saving(0), np.copy, None), 7), 3
    )


class Scaling(gym.ObservationWrapper):
    """Saves its own running count, and nothing of the env."""

    count = 0

    def observation(self, obs):
        self.count += 1
        return obs * self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Drifting(Walk):
    def noise(self):
        return self.steps


class Covering(gym.Wrapper):
    """Saves the env beneath it."""

    def state_dict(self):
        return Saving.state_dict(self.env)

    def load_state_dict(self, state):
        Saving.load_state_dict(self.env, state)


@pytest.mark.parametrize("mode", [NEXT, SAME])
@pytest.mark.parametrize(
    "factory", [_normalised, Saving, _stacked_saving, lambda: Scaling(Walk()), lambda: Covering(Drifting())]
)
def test_running_statistics_and_envs_that_save_themselves(local, factory, mode):
    first, second, third = (local(factory, autoreset_mode=mode) for _ in range(3))
    first.reset(seed=0)
    play(first, 31)
    second.load_state_dict(carried(first.state_dict()))
    third.load_state_dict(carried(second.state_dict()))
    assert_same(play(third, 30), play(first, 30))


@pytest.mark.parametrize("env", [Walk, Simulated])
def test_threaded_envs_go_on(local, env):
    first = local(env, threaded=True)
    first.reset(seed=0)
    play(first, 31)
    assert_goes_on(first, second := local(env))
    assert_goes_on(second, local(env, threaded=True))


def test_an_env_that_saves_itself_is_not_played_again(local):
    first = local(partial(Saving, 0), 1)
    first.reset(seed=0)
    play(first, 500)
    assert len(str(first.state_dict())) < 3000


class Tallying(gym.Wrapper):
    """Nothing that it keeps shows in a result."""

    def __init__(self, env, path):
        super().__init__(env)
        self.path, self.total, self.odd = path, 0, False
        self.visits, self.running = Counter(), SimpleNamespace(mean=0.0)

    def reset(self, **arguments):
        self.odd = not self.odd
        return self.env.reset(**arguments)

    def step(self, action):
        self.total += 1
        self.visits[int(action[0] > 0)] += 1
        self.running.mean += 0.1 * (float(action[0]) - self.running.mean)
        return self.env.step(action)


def test_what_wrappers_keep_across_episodes_comes_back_and_their_settings_stay(local):
    def make(path):
        return local(lambda: wrappers.RecordEpisodeStatistics(Tallying(Walk(), path)))

    first, second, third = make("old"), make("new"), make("newer")
    first.reset(seed=0)
    play(first, 40)
    second.load_state_dict(carried(first.state_dict()))
    third.load_state_dict(carried(second.state_dict()))
    assert False in first.get_attr("odd") and third.get_attr("path") == ("newer",) * 3
    for name in ("total", "odd", "visits", "running", "episode_count", "return_queue"):
        assert third.get_attr(name) == first.get_attr(name)


def test_a_wrappers_attribute_that_a_restart_set_again_comes_back(local):
    first, second = (local(lambda: Tallying(Walk(), "made"), 1, max_restarts=1) for _ in range(2))
    first.reset(seed=0)
    first.set_attr("path", "set")
    first.set_attr("total", None)  # which the next step cannot add to
    with pytest.warns(RuntimeWarning, match="restarting env 0"):
        play(first, 1)
    first.set_attr("total", 0)
    play(first, 3)
    assert_goes_on(first, second)
    assert second.get_attr("path") == ("set",)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env", [Walk, Simulated])
def test_a_game_goes_on_through_resets(local, env, mode):
    unbroken, stopped, other = (local(lambda: Lives(env(0.4)), autoreset_mode=mode) for _ in range(3))
    assert_same(stopped.reset(seed=3), unbroken.reset(seed=3))
    for step in range(25):
        other.load_state_dict(carried(stopped.state_dict()))
        stopped, other = other, stopped
        assert_same(play(stopped, 1, step), play(unbroken, 1, step))


def test_episodes_that_are_over_are_forgotten(local, monkeypatch):
    monkeypatch.setattr(journal, "MOST_STEPS", 2000)
    envs = local(lambda: Lives(Simulated(0.4)), 1)
    envs.reset(seed=0)
    play(envs, 3000)
    assert len(str(envs.state_dict())) < 50_000
    assert_goes_on(envs, local(lambda: Lives(Simulated(0.4)), 1))


class Adjustable(Walk):
    def set_ending(self, ending):
        self.ending = ending
        return True


def test_a_setter_that_returns_something_outlasts_its_episode(local):
    first = local(Adjustable)
    first.reset(seed=0)
    first.call("set_ending", 0.9)
    play(first, 10)
    assert_goes_on(first, local(Adjustable))


class WildEngine(Wild, Simulated):
    pass


class Clocked(Simulated):
    def noise(self):
        return time.perf_counter()


@pytest.mark.parametrize(
    ("odd", "why"),
    [(Wild, "no seed"), (WildEngine, "no seed"), (lambda: Scaling(Wild()), "no seed"), (Clocked, "did not come back")],
)
def test_an_env_that_would_not_go_on_the_same_is_named_and_starts_afresh(build, odd, why):
    first, second = (build("dummy", [Walk, odd, Walk], resumable=True) for _ in range(2))
    first.reset(seed=0)
    first.set_attr("wind", 2.0)
    seen = [result[0][1, 2] for result in play(first, 42)[::3]]
    with contextlib.nullcontext() if odd is Clocked else pytest.warns(UserWarning, match=f"^env 1 will not.*{why}"):
        state = first.state_dict()
    with pytest.warns(UserWarning, match=f"^env 1 cannot go on.*{why}") as caught:
        obs, info = second.load_state_dict(state)
    assert len(caught) == 1 and info["resumed"].tolist() == [True, False, True]
    assert obs[1, 1] == 0 and obs[1, 2] not in seen and second.get_attr("wind") == (2.0,) * 3
    assert_same(play(second, 9)[-3][0][::2], play(first, 9)[-3][0][::2])


def test_without_resumable_episodes_start_afresh_with_seeds_not_used_before(local):
    envs = local(lambda: wrappers.NormalizeReward(Walk()), resumable=False)
    starts = [envs.reset(seed=0)[0][:, 2]]
    envs.set_attr("wind", 100.0)
    envs.set_reset_options({"offset": 1000})
    for _ in range(3):
        play(envs, 5)
        state, counts = carried(envs.state_dict()), [one.count for one in envs.get_attr("return_rms")]
        envs = local(lambda: wrappers.NormalizeReward(Walk()), resumable=False)
        obs, info = envs.load_state_dict(state)
        assert not info["resumed"].any() and np.allclose(obs[:, 0], obs[:, 2] + 1100)
        assert [one.count for one in envs.get_attr("return_rms")] == counts
        starts.append(obs[:, 2])
    assert len(np.unique(starts)) == 12
    with pytest.warns(UserWarning, match="saved without resumable"):
        local(Walk).load_state_dict(state)


def test_an_endless_episode_that_must_be_played_again_is_dropped_at_the_limit(local, build, monkeypatch):
    monkeypatch.setattr(journal, "MOST_STEPS", 300)
    make = partial(build, "dummy", [partial(Simulated, 0), partial(Walk, 0)], resumable=True)
    first = make()
    first.reset(seed=0)
    play(first, 298)
    assert_goes_on(first, make(), 1)
    first.set_attr("wind", 3.0)
    for _ in range(500):
        play(first, 1)
        first.call("push", 1)
    with pytest.warns(UserWarning, match="^env 0 will not.*too long"):
        state = first.state_dict()
    assert len(str(state)) < 5000
    second = make()
    with pytest.warns(UserWarning, match="^env 0 cannot.*too long"):
        obs, _ = second.load_state_dict(state)
    assert obs[:, 1].tolist() == [0, 799] and second.get_attr("steps") == (799, 799)
    assert second.get_attr("wind") == (3.0, 3.0)
    assert_goes_on(second, make())


def test_a_state_from_before_the_first_reset_and_one_after_a_failure(local):
    first, second = local(Walk), local(Walk)
    first.set_attr("wind", 5.0)
    second.load_state_dict(first.state_dict())
    assert_same(second.reset(seed=1), before := first.reset(seed=1))
    first.set_attr("ending", "no number", env_ids=[0])
    with pytest.raises(TypeError):
        play(first, 1)
    with pytest.warns(UserWarning, match="will not go on.*had failed"):
        state = first.state_dict()
    with pytest.warns(UserWarning, match="had failed"):
        obs, _ = second.load_state_dict(state)
    assert np.allclose(obs[:, 0], obs[:, 2] + 5) and not np.isin(obs[:, 2], before[0]).any()


# Refusals


class Other(Walk):
    pass


class Wider(Walk):
    action_space = spaces.Box(-2, 2, (2,), np.float32)


def _edited(state):
    state = copy.deepcopy(state)
    state["envs"][1]["dict"][0][1] = "changed"
    return state


@pytest.mark.parametrize(
    ("made", "change", "message"),
    [
        ({"factory": Other}, dict, "state is of Other, but env 0 here is Walk"),
        ({"factory": Wider}, dict, r"action_space=Box.*low=-2.0.*has action_space=Box.*low=-1.0"),
        ({"count": 2}, dict, "num_envs=2, but the receiver has num_envs=3"),
        ({"autoreset_mode": SAME}, dict, "autoreset_mode=SameStep"),
        ({}, _edited, "damaged"),
        ({}, lambda state: {key: state[key] for key in state if key != "envs"}, "damaged"),
        ({}, lambda state: state | {"envs": np.zeros(3)}, "damaged"),
        ({}, lambda state: state | {"version": 3}, "version 3, newer"),
        ({}, lambda state: {"weight": 1}, "keys.*weight"),
        ({}, lambda state: [state], "got a list"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused_and_changes_nothing(local, made, change, message):
    source, receiver, twin = local(**{"factory": Walk} | made), local(Walk), local(Walk)
    for seed, envs in ((1, source), (0, receiver), (0, twin)):
        envs.reset(seed=seed)
        play(envs, 3)
    with pytest.raises((ValueError, TypeError), match=message):
        receiver.load_state_dict(change(source.state_dict()))
    assert_same(play(receiver, 20), play(twin, 20))


class Gust(float):
    pass


def test_a_users_own_object_loads_only_with_allow_pickle(local):
    first, second = local(Walk), local(Walk)
    first.reset(seed=0)
    first.set_attr("wind", Gust(2))
    with pytest.warns(UserWarning, match="allow_pickle=True.*Gust"):
        state = first.state_dict()
    with pytest.raises(ValueError, match="pickled.*Gust.*allow_pickle=True"):
        second.load_state_dict(state)
    second.load_state_dict(state, allow_pickle=True)
    assert type(second.get_attr("wind")[0]) is Gust


def test_resumable_must_be_a_flag():
    with pytest.raises(TypeError, match="resumable must be True or False, got 'yes'"):
        vecenv.make(Walk, backend="dummy", resumable="yes")


# Crashes


@pytest.mark.parametrize(
    ("backend", "mode"),
    [*(("shmem", mode) for mode in MODES), ("subproc", NEXT), ON_RAY],
    indirect=["backend"],
)
@pytest.mark.slow
def test_a_crash_cuts_only_the_culprits_episode(build, backend, local, mode, tmp_path):
    envs = build(backend, [Fragile] * 4, resumable=True, max_restarts=1, autoreset_mode=mode, num_workers=1)
    twin = local(Fragile, 4, autoreset_mode=mode)
    others = [0, 1, 3]

    def compare(steps, seed):
        for ours, theirs in zip(*([r for r in play(one, steps, seed) if type(r) is list] for one in (envs, twin))):  # noqa: B905
            assert_same([part[others] for part in ours], [part[others] for part in theirs])

    for one in (envs, twin):
        one.reset(seed=0)
    envs.set_attr("trigger", str(tmp_path / "now"), env_ids=[2])
    for turn in range(2):
        compare(9, turn)
        for one in (envs, twin):
            one.set_attr("wind", turn + 1.0)
            one.call("push", 3)
        (tmp_path / "now").touch()
        with pytest.warns(RuntimeWarning, match="playing envs 0, 1, 3 back.*env 2, in step"):
            compare(12, 5)
    assert_goes_on(envs, local(Fragile, 4, autoreset_mode=mode))


@pytest.mark.slow
def test_a_worker_killed_between_steps_loses_only_what_cannot_be_played_again(build, local):
    envs = build("shmem", [Walk, partial(Wild, 0)], resumable=True, max_restarts=1, num_workers=1)
    twin, action = local(Walk, 2), np.ones((2, 2), np.float32)
    for one in (envs, twin):
        one.reset(seed=0)
        play(one, 3)
    os.kill(pid := envs.call("pid")[0], KILL)
    assert eventually(lambda: not is_alive(pid))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        obs, _, _, truncated, info = envs.step(action)
    assert info["restarted"].tolist() == [False, True] and truncated[1]
    assert_same(obs[0], twin.step(action)[0][0])

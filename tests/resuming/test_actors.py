import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.resuming.envs import Fragile, Walk, carried
from tests.resuming.policies import Asked, Drawing, Recurrent, Sealed, Stateless, decision, in_closure, in_global
from tests.support import ROOT, assert_same, slow

SPACES = Walk.observation_space, Walk.action_space
HELD = {"make_policy": Stateless, "initial_state": np.zeros(())}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def walkers(make_policy, buffer=None, env=Walk, num_workers=None, **options):
    """On the dummy backend, unless they have a number of workers."""
    where = {"num_workers": num_workers} if num_workers else {"backend": "dummy"}
    options = {"seed": 0, "resumable": True, "pass_context": True} | where | options
    buffer = vecenv.ReplayBuffer(1000, *SPACES) if buffer is None else buffer
    return vecenv.Actors(env, 4, make_policy, buffer, **options)


def copy_of(buffer, **options):
    copy = vecenv.ReplayBuffer(buffer.capacity, buffer.observation_space, buffer.action_space, **options)
    copy.load_state_dict(buffer.state_dict())
    return copy


def rows(buffer, env):
    batch = buffer.get(buffer.ids()[buffer.get(buffer.ids()).env_id == env], n_step=3)
    return batch.obs, batch.action, batch.reward, batch.steps, batch.extras


def assert_same_rows(first, second):
    for env in range(4):
        assert_same(rows(first.buffer, env), rows(second.buffer, env))


def cuts(buffer):
    """How many episodes were left unfinished. Checks that the policy knew each row's whole episode."""
    count = 0
    for env in range(4):
        batch = buffer.get(buffer.ids()[buffer.get(buffer.ids()).env_id == env])
        total = 0.0
        for obs, reported in zip(batch.obs, batch.extras["sums"], strict=True):
            total = obs[0] + (total if obs[1] else 0)
            assert reported == total
        count += ((batch.obs[1:, 1] == 0) & ~(batch.terminated | batch.truncated)[:-1]).sum()
    return count


@pytest.mark.parametrize("options", [{"make_policy": one} for one in (Recurrent, Asked, in_closure)] + [HELD])
def test_a_policy_goes_on_with_its_memory_and_its_weights(options):
    unbroken, stopped = walkers(**options), walkers(**options)
    for turn in range(8):
        if turn % 3 == 1 and options["make_policy"] is not in_closure:
            for actors in (unbroken, stopped):
                actors.set_weights({"w": np.array(float(turn))})
        state, stopped = carried(stopped.state_dict()), walkers(buffer=copy_of(stopped.buffer), seed=9, **options)
        stopped.load_state_dict(state)
        stopped.collect(steps=12), unbroken.collect(steps=12)
    assert_same_rows(stopped, unbroken)
    assert cuts(stopped.buffer) == 0


@pytest.mark.slow
def test_memory_in_a_global_variable_goes_on_in_each_worker():
    with walkers(in_global, num_workers=2) as first:
        first.collect(steps=20)
        with walkers(in_global, copy_of(first.buffer), num_workers=2) as second:
            second.load_state_dict(carried(first.state_dict()))
            first.collect(steps=40), second.collect(steps=40)
    assert_same_rows(first, second)


@pytest.mark.slow
def test_a_torch_module_goes_on_with_its_hidden_state():
    import torch

    class Net(torch.nn.Module):
        def __init__(self, actor=None):
            super().__init__()
            self.cell, self.hidden = torch.nn.GRUCell(3, 2).double(), None

        def forward(self, obs, context):
            kept = None if self.hidden is None else self.hidden * torch.from_numpy(~context.first)[:, None]
            self.hidden = self.cell(torch.from_numpy(obs), kept)
            return self.hidden.float()

    first = walkers(Net)
    first.set_weights(Net().state_dict())
    first.collect(steps=20)
    second = walkers(Net, copy_of(first.buffer))
    second.load_state_dict(carried(first.state_dict()))
    first.collect(steps=40), second.collect(steps=40)
    assert_same_rows(first, second)


def test_what_a_state_cannot_hold_of_a_policy_is_named_and_costs_the_open_episodes():
    first = walkers(Sealed, env=partial(Walk, 0))
    first.collect(steps=20)
    with pytest.warns(UserWarning, match=r"does not cover policy\.noise.*envs 0, 1, 2, 3 start fresh"):
        state = carried(first.state_dict())
    second = walkers(Sealed, copy_of(first.buffer), partial(Walk, 0))
    with pytest.warns(UserWarning, match=r"policy\.noise"):
        second.load_state_dict(state)
    second.collect(steps=20)
    assert cuts(second.buffer) == 4


@pytest.mark.slow
def test_on_other_workers_only_a_state_that_the_library_holds_goes_on():
    for options in (HELD, {"make_policy": Recurrent}):
        with walkers(env=partial(Walk, 0), num_workers=2, **options) as first:
            for weight in (1.0, 2.0):
                first.set_weights({"w": np.array(weight)})
                first.collect(steps=20)
            second = walkers(buffer=copy_of(first.buffer), env=partial(Walk, 0), **options)
            if options is HELD:
                second.load_state_dict(carried(first.state_dict()))
            else:
                with pytest.warns(UserWarning, match="envs 0, 1, 2, 3 start fresh episodes.*num_workers=2"):
                    second.load_state_dict(carried(first.state_dict()))
        second.collect(steps=20)
        assert cuts(second.buffer) == (0 if options is HELD else 4) and rows(second.buffer, 0)[4]["w"][-1] == 2


@pytest.mark.parametrize(("options", "lost"), [(HELD, 1), slow({"make_policy": Recurrent}, 4)])
@pytest.mark.slow
def test_a_restarted_policy_inherits_no_episode_without_its_state(tmp_path, options, lost):
    with walkers(env=partial(Fragile, 0), num_workers=1, max_restarts=1, **options) as actors:
        actors.set_weights({"w": np.array(1.0)})
        actors.collect(steps=20)
        actors.set_attr("trigger", str(tmp_path / "now"), env_ids=[2])
        (tmp_path / "now").write_text("7")
        with pytest.warns(RuntimeWarning, match="restarting"):
            actors.collect(steps=40)
    assert cuts(actors.buffer) == lost


def test_a_policy_that_refuses_its_first_weights_takes_its_episodes_with_it():
    class Refusing(Recurrent):
        def load_state_dict(self, weights):
            self.weights = {"w": weights["w"]}

    actors = walkers(Refusing, env=partial(Walk, 0))
    actors.collect(steps=8)
    with pytest.raises(KeyError):
        actors.set_weights({})
    actors.collect(steps=8)
    assert cuts(actors.buffer) == 4


def test_a_state_of_another_initial_state_is_refused():
    first = walkers(**HELD)
    first.collect(steps=8)
    with pytest.raises(ValueError, match="initial_state"):
        walkers(Stateless, initial_state=np.zeros(2)).load_state_dict(first.state_dict())


def test_loaded_weights_keep_their_age_even_if_they_are_set_again():
    first = walkers(Recurrent, vecenv.ReplayBuffer(99, *SPACES, max_staleness=2))
    for weight in range(3):
        first.set_weights({"w": np.array(float(weight))})
    first.collect(steps=8)
    for weights, version in ([], 2), ([2.0], 2), ([3.0], 3), ([2.0, 3.0], 3):
        second = walkers(Recurrent, copy_of(first.buffer, max_staleness=2))
        second.load_state_dict(first.state_dict())
        for weight in weights:
            second.set_weights({"w": np.array(weight)})
        assert second.buffer.version == version
    first.buffer.version = 9
    second = walkers(Recurrent, copy_of(first.buffer, max_staleness=2))
    second.load_state_dict(first.state_dict())
    assert second.collect(steps=8).steps == 8 and second.buffer.stats().eligible == 0


def test_weights_that_need_pickle_are_loaded_only_on_trust_and_never_left_out():
    def make_policy(actor):
        def policy(obs, context):
            return decision(obs[:, 0], policy.weight)

        policy.weight, policy.load_state_dict = 0.0, lambda weights: setattr(policy, "weight", weights.keywords["w"])
        return policy

    first, weights = walkers(make_policy), partial(dict, w=3.0)
    first.set_weights(weights)
    state = carried(first.state_dict())
    wary, trusting = walkers(make_policy), walkers(make_policy)
    wary.load_state_dict(state), trusting.load_state_dict(state, allow_pickle=True)
    with pytest.raises(RuntimeError, match="Call set_weights.*allow_pickle=True"):
        wary.collect(steps=4)
    wary.set_weights(weights)
    for actors in (wary, trusting):
        actors.collect(steps=4)
        assert rows(actors.buffer, 0)[4]["w"].tolist() == [3]


@pytest.mark.parametrize("buffer_first", [True, False])
@pytest.mark.parametrize("workers", [(None, None, None), slow((2, 1, None))])
def test_steps_that_a_limiter_holds_are_kept_in_either_order_of_saving(buffer_first, workers):
    def filmed():
        frames = gym.spaces.Box(-np.inf, np.inf, (600,), np.float64)  # large enough to be written in place
        env = gym.wrappers.TransformObservation(Walk(), partial(np.resize, new_shape=600), frames)
        return gym.wrappers.FrameStackObservation(env, 3)

    options = {"limiter": vecenv.RateLimiter(1, min_size=8, tolerance=32, timeout=0), "frame_stack": 3}
    spaces = filmed().observation_space, Walk.action_space
    state, buffer = None, vecenv.ReplayBuffer(1000, *spaces, **options)
    for num_workers in workers:
        with walkers(None, buffer, filmed, num_workers) as actors:
            if state:
                actors.load_state_dict(state)
                actors.load_state_dict(carried(actors.state_dict()))  # with the steps still in hand
            with pytest.raises(vecenv.RateLimited):
                actors.collect(steps=400)
            before = copy_of(buffer, **options)
            state = carried(actors.state_dict())
            buffer = before if buffer_first else copy_of(buffer, **options)
        while buffer.can_sample(4):
            buffer.sample(4)
    (last := walkers(None, buffer, filmed)).load_state_dict(state)
    admitted, last.buffer = len(buffer), None
    (unbroken := walkers(None, vecenv.ReplayBuffer(1000, *spaces), filmed)).collect(steps=600)
    stored = buffer.get(buffer.ids())
    assert len(buffer) > admitted and len(last.poll().episode_lengths) == (stored.terminated | stored.truncated).sum()
    for env in range(4):
        ours, theirs = rows(buffer, env)[:4], rows(unbroken.buffer, env)[:4]
        assert_same([part[:-2] for part in ours], [part[: len(ours[0]) - 2] for part in theirs])


def test_held_steps_in_a_state_of_version_2_are_stored():
    """It is of four `Walk`s on a buffer that had admitted 8 steps, and `rows` are those that it held."""
    saved = json.loads((ROOT / "tests/data/actors-held-v2.json").read_text())
    with walkers(None, resumable=False) as actors:
        with pytest.warns(UserWarning, match="not the one saved beside"):
            actors.load_state_dict(saved["state"])
        buffer, actors.buffer = actors.buffer, None
    held = buffer.get(buffer.ids())
    assert len(held) and {name: getattr(held, name).tolist() for name in saved["rows"]} == saved["rows"]


def test_a_loaded_buffer_is_filled_from_seeds_that_it_has_not_seen():
    def make_policy(actor):
        rng = np.random.default_rng(actor.seed)
        return lambda obs, context: rng.random((len(obs), 2), np.float32)

    (first := walkers(make_policy)).collect(steps=40)
    (moved := walkers(make_policy, seed=4)).collect(steps=40)
    for seed in (0, 1):
        (again := walkers(make_policy, copy_of(first.buffer), seed=seed)).collect(steps=40)
        ours, theirs = again.buffer.get(np.arange(40, 80)), moved.buffer.get(np.arange(40))
        assert_same((ours.obs, ours.action), (theirs.obs, theirs.action))
    (late := walkers(make_policy)).reset(seed=0)
    late.buffer = copy_of(first.buffer)
    late.collect(steps=4)
    assert_same(late.buffer.get(np.arange(40, 44)).obs, moved.buffer.get(np.arange(4)).obs)


def test_a_state_of_version_1_brings_back_every_generator():
    """It was taken after 30 steps of these actors, and the rewards are of their next 20."""
    saved = json.loads((ROOT / "tests/data/actors-v1.json").read_text())
    buffer = vecenv.ReplayBuffer(99, *SPACES)
    with vecenv.Actors(Walk, 2, Drawing, buffer, resumable=True, num_workers=1) as actors:
        actors.load_state_dict(saved["state"])
        actors.collect(steps=20)
    assert buffer.get(buffer.ids()).reward.tolist() == saved["next_rewards"]

"""`Actors`: collecting with a policy in every worker."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from vecenv import arguments
from vecenv.buffers.intake.destinations import require_destination
from vecenv.collection import memory, probing, resuming
from vecenv.collection.actors.actor import Actor
from vecenv.collection.actors.messages import ActorInfo, Blueprint, Reset, Setup
from vecenv.collection.actors.requests import ask_each
from vecenv.collection.actors.resuming import ActorStates
from vecenv.collection.actors.scheduler import Scheduler
from vecenv.collection.actors.weights import WeightStore
from vecenv.collection.base import Collecting, checked_reset_seed
from vecenv.data.layout import Layout
from vecenv.data.packing import pack_for_worker
from vecenv.envs.host import hosts_of
from vecenv.errors import EnvError, SpaceMismatch
from vecenv.runner import calls, inputs
from vecenv.runner.backends import EnvSource, env_factories, pool_of
from vecenv.runner.dispatcher import Dispatcher, grace_of
from vecenv.runner.inputs import EnvIds
from vecenv.runner.spaces import Agreement, agree, stores
from vecenv.runner.states import EnvStates
from vecenv.workers.messages import Request
from vecenv.workers.pool import PATIENCE

_Self = TypeVar("_Self")


class Actors(Collecting):
    """Workers that each step a slice of the envs with a policy of their own, and fill `buffer`.

    `make_policy(actor)` runs once in each, and returns a policy as `Collector` takes; `actor` has `index`, `seed` and
    `env_ids`. None acts at random. `env`, `backend` and `options` are as in `make`; `pass_context`,
    `initial_state` and `chunk` as in `Collector`.

    Notes:
    - The buffer's spaces must be the envs', except that a Box may have other bounds or another float dtype.
    - A policy sees all of its actor's envs, except: under `chunk` those that need actions; in `run` those with a job;
      of threaded or async envs those that are ready; and of a `Batched` those that are not resetting, in which case
      `collect(steps=)` gives each actor its share, and not each env. `context.env_ids` names them.
    - A worker's global random streams follow from `seed`, except on "dummy". `autoreset_mode` changes nothing.
    - On "shmem", frames of 4 kB or more are written straight into the buffer, whose frames move to shared memory. Those
      on their way enlarge it by two to four chunks an actor: 64 MB each at most, and a quarter of the capacity in all.
      With `compress` the actor compresses them, and with `directory` this process writes them.
    - After a restart, an env may get a few steps more than its share. Under `resumable`, envs that only shared a lost
      process go on with their episodes, unless the policy changes as it acts.
    - `stats.seconds_in` has the actors' mean, plus this process's time in the buffer and at the limiter.
    """

    _KIND = "Actors"

    num_envs: int
    """How many envs there are."""
    num_workers: int
    """Over how many workers they are split."""
    single_observation_space: gym.Space[Any]
    """One env's observation space."""
    single_action_space: gym.Space[Any]
    """One env's action space."""
    single_reward_space: gym.spaces.Box
    """One env's `reward_space`, or else a Box of shape ()."""

    def __init__(
        self,
        env: EnvSource | Sequence[EnvSource],
        num_envs: int | None = None,
        make_policy: Callable[[ActorInfo], Callable[..., Any]] | None = None,
        buffer: Any = None,
        *,
        seed: int | None = None,
        num_workers: int | None = None,
        backend: str = "shmem",
        pass_context: bool = False,
        initial_state: Any = None,
        chunk: int | None = None,
        wrappers: Sequence[Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]] = (),
        env_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._seed = None if seed is None else arguments.integer("seed", seed, 0)
        factories = env_factories(env, num_envs, wrappers, env_kwargs)
        self.num_envs = len(factories)
        memory.require_state(initial_state)
        self._initial_state, takes_context = initial_state, bool(pass_context) or initial_state is not None
        self._chunk = None if chunk is None else arguments.integer("chunk", chunk)
        blueprint = Blueprint(_shipped(make_policy), takes_context, initial_state, self._chunk, self._seed)
        for name in options.keys() & {"caller_steps", "wait_num", "groups"}:
            raise TypeError(f"{name} cannot be used with Actors, which each keep their own pace. Leave it out")
        pool, checked = pool_of(backend, options | {"num_workers": num_workers})
        # Resetting in the same step gives the same rows as any other mode, and batches of all of an actor's envs.
        checked = dataclasses.replace(checked, autoreset_mode=AutoresetMode.SAME_STEP)
        rules = checked.rules._replace(hosted_policy=True)
        self._dispatcher = dispatcher = Dispatcher(pool, checked, self.num_envs, "Actors")
        self._calls = calls.Calls(dispatcher)
        with dispatcher.starting(self):
            hosts = hosts_of(factories, rules, functools.partial(Actor, pack_for_worker(blueprint), rules))
            self._connect(agree("Actors", dispatcher.build(hosts), checked.observation_mode), backend, buffer)
        self._made = True

    def __setattr__(self, name: str, value: Any) -> None:
        """An assignment that the workers would never hear of is refused. A subclass may have attributes of its own."""
        unknown = not name.startswith("_") and not hasattr(type(self), name)
        if unknown and "_made" in vars(self) and (type(self) is Actors or name in _FIXED):
            raise AttributeError(
                f"actors.{name} cannot be assigned: the policies and envs are in the workers, which would not see it. "
                "Use set_weights for the policies and set_attr for the envs, or make new Actors"
            )
        super().__setattr__(name, value)

    def _connect(self, agreed: Agreement, backend: str, buffer: Any) -> None:
        dispatcher = self._dispatcher
        self.single_observation_space = agreed.single_observation_space
        self.single_action_space = agreed.single_action_space
        self.single_reward_space = agreed.single_reward_space
        self.num_workers = len(dispatcher.workers)
        self._require_fit(buffer)
        layouts = Layout(self.single_observation_space), Layout(self.single_action_space)
        if self._chunk is not None and not layouts[1].fixed:
            raise ValueError(f"chunk={self._chunk} needs actions of a fixed size, got {self.single_action_space}")
        answers, shared = ask_each(dispatcher, "prepare", [None] * self.num_workers), backend == "shmem"
        takes_weights, first_ready = all(one[0] for one in answers), any(one[1] for one in answers)
        self._batched, mode = agreed.batched, agreed.batch_mode or AutoresetMode.SAME_STEP
        dispatcher.attach(Request("open", (Setup(*layouts, self.single_reward_space.shape, mode, first_ready),)))
        if self._seed is not None:
            dispatcher.restarts.note_seeds({i: self._seed + i for i in range(self.num_envs)})
        self._weights = WeightStore(shared, 0 if backend == "ray" else self.num_workers, takes_weights)
        self._scheduler = Scheduler(dispatcher, self._weights, shared, first_ready, self._seed)
        self._states = ActorStates(dispatcher, self._scheduler, EnvStates(dispatcher, self._calls, self), self._weights)
        super().__init__(self._scheduler, self._seed, dispatcher.options.max_restarts)
        self._warned = False
        self.buffer = buffer

    @property
    def buffer(self) -> Any:
        """Where the rows go, or None. It can be assigned, also while they collect in the background."""
        return self._scheduler.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        self._require_fit(buffer)
        with self.paused():
            self._put_down_steps()
            self._scheduler.use(buffer)
            self._warned = self._warned or probing.warn_of_old_scales(self, buffer)

    def _put_down_steps(self) -> None:
        if self._scheduler.has_steps_in_hand():
            self._store_steps_in_hand()

    def _require_fit(self, buffer: Any) -> None:
        if buffer is None:
            return
        require_destination(buffer)
        for what in ("observation", "action", "reward"):
            ours, theirs = getattr(self, f"single_{what}_space"), getattr(buffer, f"{what}_space")
            if not (ours.shape == theirs.shape if what == "reward" else stores(theirs, ours)):
                raise SpaceMismatch(
                    f"the buffer's {what}_space is {theirs}, but the envs have {ours}. "
                    f"Make the buffer with {what}_space=actors.single_{what}_space",
                    range(self.num_envs),
                    "add",
                )

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        """Start fresh episodes in all envs. The episodes under way stay in the buffer, cut where they are.

        `options` is a dict for all envs, or a list with one for each.
        """
        seed = checked_reset_seed(seed, options)
        ids, pack = range(self.num_envs), self._dispatcher.pool.pack
        if (each := inputs.options_by_env(options, ids)) is None:
            if not isinstance(options, Mapping | None):
                raise TypeError(f"options must be None, a dict, or a list of those, one for each env, got {options!r}")
            each = dict.fromkeys(ids, options) if options else {}
        elif self._batched:
            raise ValueError("a list of options cannot be used with Batched, whose envs are reset together. Use a dict")
        packed = {i: inputs.packed(pack, "options", one) for i, one in each.items()} or None
        with self.paused():
            self._put_down_steps()
            self._scheduler.reset(Reset(seed, packed))

    def _require_jobs(self) -> None:
        if self._batched:
            raise ValueError("run(jobs) cannot be used with Batched, which resets no env by itself. Use Python envs")

    def start(self) -> None:
        """Collect in the background, going on from the last call, until `stop`."""
        self._dispatcher.require_sound()  # else only a later `poll` or `stop` would tell
        super().start()

    def set_weights(self, weights: Any) -> None:
        """Give each policy this nesting of arrays or tensors, through its `load_state_dict`, between two steps.

        Rows made with them are stamped with the `buffer.version` of this moment. Under `max_staleness` that is
        raised by one first, if it has not changed since the last set. The first set is loaded before this returns.
        Later ones must have its names and shapes, and cost one copy.

        Notes:
        - Each policy gets a whole set, never a mix, and may keep it. Tensors arrive on the CPU, other arrays as
          NumPy's.
        - Weights that need pickle are loaded from a state only with `allow_pickle`; otherwise set them again.
        """
        if not self._weights.wanted:
            raise TypeError(
                "set_weights needs a make_policy whose policy has a method load_state_dict(weights), such as a torch "
                "Module. For a function, set that attribute: policy.load_state_dict = net.load_state_dict"
            )
        self._dispatcher.require_sound()
        written = self._weights.write(weights)
        first = self._weights.newest is None
        with self._turn() if first else contextlib.nullcontext():
            if first:
                self._dispatcher.require_idle("call", None)
                ask_each(self._dispatcher, "prepare", [written.shipped()] * self.num_workers)
            self._states.publish(written)

    # The envs. In the background, these take effect between two chunks.

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`, found through its wrappers, and called with the arguments if it is callable."""
        return self._call(None, name, args, kwargs)

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """As `call` with no arguments, for the envs of `env_ids`."""
        return self._call(env_ids, name, (), {})

    def _call(self, env_ids: EnvIds, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if name in ("reset", "step", "close"):
            way = "collect" if name == "step" else name
            raise ValueError(f"the envs' {name} cannot be called behind their actors' backs. Use actors.{way}()")
        with self._turn():
            return self._calls.apply(env_ids, name, calls.call, name, args, kwargs)

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None, broadcast: bool = False) -> None:
        """Set an attribute through the wrappers. A list or tuple has one value for each env, unless `broadcast`."""
        with self._turn():
            self._calls.assign(env_ids, name, calls.set_attr, values, broadcast)

    def set_reset_options(self, options: Any, env_ids: EnvIds = None) -> None:
        """Have every later reset of these envs pass `options`: one dict or None for all, or a list, one each."""
        with self._turn():
            self._calls.set_reset_options(env_ids, options)

    def render(self, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Each env's frame, in its `render_mode`."""
        return self.get_attr("render", env_ids)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._dispatcher.turns.take():
            self._scheduler.recover()
            yield

    def _save(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        return self._states.save_unasked() if self._collecting else self._states.save()

    def _loader(self, content: Mapping[str, Any], allow_pickle: bool) -> resuming.Loader:
        memory.require_fit(self._initial_state, content["progress"])
        return self._states.loader(content, allow_pickle)

    # Closing

    @property
    def closed(self) -> bool:
        """Whether they have been closed."""
        return self._dispatcher.closed

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Stop the background, close the envs as a runner does, and end the workers."""
        grace = grace_of(timeout, terminate)
        try:
            self._abandon_background(PATIENCE if grace is None else grace)
        finally:
            self._dispatcher.close(grace)
            self._scheduler.release()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("Actors cannot be pickled or copied. Make them in the process that uses them")


_FIXED = frozenset({"policy", "envs", *Actors.__annotations__, *inspect.signature(Actors).parameters})


def _shipped(make_policy: Any) -> bytes | None:
    if make_policy is None:
        return None
    if not callable(make_policy):
        raise TypeError(f"make_policy must be a function from an actor to its policy, or None, got {make_policy!r}")
    if hasattr(make_policy, "load_state_dict") and not isinstance(make_policy, type):
        raise TypeError(
            f"make_policy must be a function that makes a policy, but this {type(make_policy).__name__} is a policy "
            "itself. Pass `lambda actor: policy`"
        )
    try:
        return pack_for_worker(make_policy)
    except Exception as error:
        raise EnvError(
            f"make_policy={make_policy!r} cannot be pickled for the actors ({type(error).__name__}: {error}). "
            "Create that object inside make_policy, and send weights with set_weights",
            (),
            "policy",
        ) from error

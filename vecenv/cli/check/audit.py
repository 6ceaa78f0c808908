"""The worker's side of `vecenv check`: it builds the user's env, and examines every reset and step of it."""

from __future__ import annotations

import asyncio
import copy
import functools
import hashlib
import inspect
import pickle
import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from vecenv.cli import advice as advising
from vecenv.cli.targets import Target
from vecenv.data import infos
from vecenv.data.layout import Layout, Leaf, Misfit
from vecenv.data.packing import pack_for_parent, unpack
from vecenv.envs import foreign, rewards
from vecenv.envs.batch import Batched
from vecenv.envs.factories import Factories, Slice
from vecenv.errors import EnvError
from vecenv.resume.outside import global_streams
from vecenv.runner.backends import make

# Below this many seconds a step, infos cost too little to be worth a change, however cheap the env.
_NEGLIGIBLE = 100e-6
# What Gymnasium's checker says of nearly every env, and nobody can act on.
_NOISE = re.compile("different from the unwrapped version|value is -?infinity")
# What it raises of an env that a runner copes with, since the runner copies each result at once.
_HARMLESS = re.compile("share an object")
_ONE_NUMBER = "Return one number, or give the env a `reward_space`: a Box of the reward's shape"


@dataclass(frozen=True)
class Finding:
    check: str
    severity: str  # "fault": a run will fail or be wrong. "warning": it will work, but could be better
    problem: str
    advice: str


Notes = list[tuple[str, Finding]]  # each with its subject, such as a leaf or an info key


class _BatchOfOne(gym.Env[Any, Any]):
    """A native batch of one env, as a runner presents it."""

    def __init__(self, batched: Any) -> None:
        self._envs = envs = make(batched, 1, backend="dummy")
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self.reward_space = envs.single_reward_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self._envs.reset(seed=seed)
        return next(iter(iterate(self._envs.observation_space, obs))), infos.row(info, 0)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        actions: Any = create_empty_array(self.action_space)
        actions = concatenate(self.action_space, [action], actions)
        obs, reward, terminated, truncated, info = self._envs.step(actions)
        obs = next(iter(iterate(self._envs.observation_space, obs)))
        return obs, reward[0], terminated[0], truncated[0], infos.row(info, 0)

    def close(self) -> None:
        self._envs.close()


class Audit(gym.Env[Any, Any]):
    """Stands in for the env, so that nothing it returns can stop the runner.

    Each info holds a digest of the env's result and any new findings, so that those outlive a later crash.
    The env is built by a call, not by the constructor, so that `env_timeout` covers that too.
    """

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self) -> None:
        self._env: Any = None
        self._subjects: set[tuple[str, str]] = set()
        self._notes: Notes = []  # not yet reported
        self._costs: list[tuple[float, float]] = []  # of a step and of sending its info
        self._largest_info: tuple[int, Any] = (0, None)  # bytes, key
        self._steps = 0
        self._loop: Any = None  # of an async env

    def build(self, find_factory: Callable[[], Callable[[], Any]]) -> int:
        """Returns the identity of the env."""
        warnings.filterwarnings("ignore", module="gymnasium.utils.passive_env_checker")  # `conform` reports these
        factory = find_factory()
        env = _BatchOfOne(factory) if isinstance(factory, Batched) else factory()
        if not isinstance(env, gym.Env):
            raise foreign.refusal(env)
        self._env = env
        self._reward_shape = rewards.space_of(env).shape
        self._observations, self._actions = Layout(env.observation_space), env.action_space
        for what, space in (("observation", env.observation_space), ("action", env.action_space)):
            self._examine_space(what, space)
        self._require_pickle("metadata", "the env's metadata", env.metadata, "Keep only plain data in it")
        return id(env.unwrapped)

    def shipment(self, find_factory: Callable[[], Callable[[], Any]]) -> bytes | Finding | None:
        """The factory as a runner would send it. None for a native batch."""
        if isinstance(factory := find_factory(), Batched):
            return None
        try:
            return pickle.dumps(Slice(Factories([factory]), range(1)))
        except EnvError as error:
            return _unreachable(error.__cause__)

    def receive(self, shipment: bytes) -> Finding | None:
        try:
            factory_of(shipment)
        except Exception as error:
            return _unreachable(error)
        return None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        if seed is not None:
            self._actions, self._steps = copy.deepcopy(self._env.action_space), 0
            self._actions.seed(seed)
        result, _ = self._watched("reset", lambda: self._env.reset(seed=seed))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"reset() must return (observation, info), got {result!r:.200}")
        when = f"in a reset after {self._steps} steps" if self._steps else "in the first reset"
        self._examine_info(result[1], when)
        return 0, self._report(self._examine_observation(result[0], when), when)

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        drawn = self._actions.sample()
        result, seconds = self._watched("step", lambda: self._env.step(drawn))
        if not isinstance(result, (tuple, list)) or len(result) != 5:
            raise TypeError(
                f"step() must return (observation, reward, terminated, truncated, info), got {result!r:.200}"
            )
        obs, reward, terminated, truncated, info = result
        self._steps += 1
        when = f"at step {self._steps}"
        self._costs.append((seconds, self._examine_info(info, when)))
        flags = bool(terminated), bool(truncated)
        values = [*self._examine_observation(obs, when), self._examine_reward(reward, when), flags]
        return 0, 0.0, *flags, self._report(values, when)

    def conform(self) -> Notes:
        """Run Gymnasium's own checker."""
        advice = "Make the env follow Gymnasium's API; `gymnasium.utils.env_checker.check_env(env)` repeats this check"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                # Those two would open windows, and rebuild the env from a spec that may lack the user's wrappers.
                check_env(self._env, skip_render_check=True, skip_close_check=True)
            except Exception as error:
                severity = "warning" if _HARMLESS.search(str(error)) else "fault"
                self._note("gymnasium", "", severity, f"Gymnasium's checker says: {_text(error)}", advice)
        for one in caught:
            text = _text(one.message)
            of_vectors = "The reward returned by" in text and self._reward_shape
            if "WARN: " in str(one.message) and not _NOISE.search(text) and not of_vectors:
                self._note("gymnasium", text, "warning", f"Gymnasium's checker says: {text}", advice)
        return self._notes

    def weigh_infos(self) -> Notes:
        if self._costs:
            step, info = map(statistics.median, zip(*self._costs, strict=True))
            if info > max(step, _NEGLIGIBLE):
                size, key = self._largest_info
                problem = (
                    f"infos dominate the step's cost: {info * 1e6:,.0f} us to send one, and {step * 1e6:,.0f} us to "
                    f"step. The largest is info[{key!r}], of {size:,} bytes"
                )
                advice = "Keep only the keys you need, with info_keys=[...], or report that one only as episodes end"
                self._note("info-cost", "", "warning", problem, advice)
        return self._notes

    def advise(self, target: Target, num_envs: int) -> list[str]:
        warnings.filterwarnings("ignore", module="gymnasium.utils.passive_env_checker")
        return advising.for_env(target, num_envs)

    def is_async(self) -> bool:
        return self._loop is not None

    def nondeterministic(self) -> bool:
        return bool(self._env.spec and self._env.spec.nondeterministic)

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            self._awaited(env.close())

    def _awaited(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(result)

    def _note(self, check: str, subject: str, severity: str, problem: str, advice: str) -> None:
        """Keep the first finding on each subject."""
        if (check, subject) not in self._subjects:
            self._subjects.add((check, subject))
            self._notes.append((subject, Finding(check, severity, problem, advice)))

    def _report(self, values: list[Any], when: str) -> dict[str, Any]:
        notes, self._notes = self._notes, []
        return {"digest": f"{when}: {_digest(values)}"} | ({"findings": notes} if notes else {})

    def _watched(self, phase: str, call: Callable[[], Any]) -> tuple[Any, float]:
        before, started = global_streams(), time.perf_counter()
        result = self._awaited(call())
        seconds, after = time.perf_counter() - started, global_streams()
        for name in (name for name in before if before[name] != after[name]):
            problem = (
                f"{phase}() uses the global random state of {name}. The envs of a worker share that state, so results "
                "depend on the backend and the number of workers"
            )
            advice = "Draw from self.np_random, which super().reset(seed=seed) seeds, or from a generator seeded by it"
            self._note("global-randomness", name, "fault", problem, advice)
        return result, seconds

    def _examine_space(self, what: str, space: gym.Space[Any]) -> None:
        self._require_pickle("space", f"the {what} space", space, "Define it with plain data and importable classes")
        for leaf in Layout(space).leaves:
            if not leaf.fixed:
                problem = (
                    f"{_name(what, leaf)} is a {type(leaf.space).__name__}, which has no fixed size, so it cannot use "
                    "shared memory and is pickled at every step"
                )
                advice = "It works as it is. For speed, drop it or encode it as a Box of fixed shape, in a wrapper"
                self._note("shared-memory", _name(what, leaf), "warning", problem, advice)

    def _examine_observation(self, obs: Any, when: str) -> list[Any]:
        """Returns its leaves."""
        try:
            parts = zip(self._observations.leaves, self._observations.flatten(obs), strict=True)
            values = [(leaf, leaf.conform(part) if leaf.fixed else part) for leaf, part in parts]
        except Misfit as misfit:
            advice = "Return the keys, shape and dtype of observation_space, or change the space to match"
            self._note("observation", "", "fault", f"{when}, the observation {misfit}", advice)
            return []
        for leaf, value in values:
            name = _name("observation", leaf)
            if leaf.dtype.kind == "f" and not np.isfinite(value).all():
                advice = "Find the division, logarithm or unstable state behind it, and end the episode before then"
                self._note("nan", name, "fault", f"{when}, {name} holds {_first(value, ~np.isfinite(value))}", advice)
            elif not leaf.space.contains(value):
                advice = "Clip it, or widen observation_space: code that scales or encodes by the space will be wrong"
                self._note("observation", name, "fault", f"{when}, {name} {_outside(leaf, value)}", advice)
            if not leaf.fixed:
                self._require_pickle("observation", name, value, "Return plain data")
        return [value for _, value in values]

    def _examine_reward(self, reward: Any, when: str) -> Any:
        try:
            array = rewards.conformed(reward, self._reward_shape).copy()
        except (Misfit, ValueError):
            shape = self._reward_shape
            advice = f"Return an array of shape {shape}, as reward_space says" if shape else _ONE_NUMBER
            self._note("reward", "", "fault", f"{when}, the reward is {reward!r:.80}", advice)
            return None
        if not np.isfinite(array).all():
            advice = "Return a finite number: one such reward ruins every weight of a network"
            self._note("nan", "reward", "fault", f"{when}, the reward is {_first(array, ~np.isfinite(array))}", advice)
        return array

    def _examine_info(self, info: Any, when: str) -> float:
        """Returns the seconds that it takes to reach the caller."""
        if not isinstance(info, Mapping):
            self._note("info", "", "fault", f"{when}, the info is {info!r:.80}", "Return a dict, even an empty one")
            return 0.0
        advice = "Convert it to plain data, or leave it out with info_keys=[...]"
        sizes = {key: self._require_pickle("info", f"info[{key!r}]", value, advice) for key, value in info.items()}
        sendable = {key: info[key] for key, size in sizes.items() if size}
        self._largest_info = max([self._largest_info, *((sizes[key], key) for key in sendable)], key=lambda x: x[0])
        started = time.perf_counter()
        infos.merge([unpack(pack_for_parent(infos.pack([(0, sendable)], pack_for_parent)))], 1)
        return time.perf_counter() - started

    def _require_pickle(self, check: str, name: str, value: Any, advice: str) -> int:
        """Returns the pickle's size, or 0 where there is none."""
        try:
            unpack(packed := pack_for_parent(value))
        except Exception as error:
            problem = f"{name} cannot be pickled, so it cannot leave a worker ({_text(error)})"
            self._note(check, f"pickle {name}", "fault", problem, advice)
            return 0
        return len(packed)


def _unreachable(cause: BaseException | None) -> Finding:
    return Finding(
        "factory",
        "fault",
        f"the factory cannot be pickled and rebuilt, so it cannot reach a worker ({type(cause).__name__}: {cause})",
        "Create locks, files and connections inside the factory; or use context='fork' or backend='dummy'",
    )


@functools.cache
def factory_of(shipment: bytes) -> Callable[[], Any]:
    """Once in each process: as in a run, the envs of a worker share what their factory holds."""
    return pickle.loads(shipment)(0)  # type: ignore[no-any-return]


def _digest(values: list[Any]) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            digest.update(value.tobytes())
        elif isinstance(value, (tuple, list, Mapping)):
            pending.extend(value.values() if isinstance(value, Mapping) else value)
        elif isinstance(value, (str, bytes, int, float)):  # another object's text may hold its address
            digest.update(ascii(value).encode())
    return digest.hexdigest()


def _name(what: str, leaf: Leaf) -> str:
    return f"the {what} at {leaf.name!r}" if leaf.path else f"the {what}"


def _outside(leaf: Leaf, value: Any) -> str:
    if not isinstance(space := leaf.space, gym.spaces.Box):
        return f"is {value!s:.80}, outside its space {space}"
    wrong = (value < space.low) | (value > space.high)
    return f"holds {_first(value, wrong)}, outside its space's bounds, {space.low[wrong][0]} to {space.high[wrong][0]}"


def _first(array: np.ndarray, wrong: np.ndarray) -> str:
    return _number(array[wrong][0]) + (f" at index {np.argwhere(wrong)[0].tolist()}" if array.ndim else "")


def _number(value: Any) -> str:
    return "NaN" if np.isnan(value) else str(value)


def _text(message: Any) -> str:
    """On one line, without the colour codes of Gymnasium's logger."""
    return " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", str(message)).split()) or type(message).__name__

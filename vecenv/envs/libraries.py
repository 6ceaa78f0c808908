"""Other libraries' vector envs: how each is seeded, reset and stepped, and what each of its steps was.

A `Batched` group and a `Collector` both drive such an env through a `Driven`, so its quirks are known only here.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.data import infos
from vecenv.data.layout import Layout, object_array
from vecenv.data.tensors import is_tensor, to_numpy
from vecenv.envs.foreign import is_a
from vecenv.envs.results import Kind
from vecenv.envs.rewards import Tap

Info = dict[str, Any]
Rows = np.ndarray | slice

# Kept on a first-ready env, for the next collector too: the envs of its last result. All others are in flight.
_IDLE = "_vecenv_idle"
_SEED_LIMIT = 2**31 - 2**20  # ALE and EnvPool take an int32, and EnvPool adds the env's index


def wrappers(envs: gym.vector.VectorEnv) -> Iterator[Any]:
    """Outermost first."""
    while isinstance(envs, gym.vector.VectorWrapper):
        yield envs
        envs = envs.env


def summary_keys(envs: gym.vector.VectorEnv) -> tuple[str, ...]:
    """Those under which vector wrappers tell of an episode that has ended."""
    return tuple(vars(layer)["_stats_key"] for layer in wrappers(envs) if "_stats_key" in vars(layer))


def declared_mode(envs: gym.vector.VectorEnv) -> AutoresetMode | None:
    base = envs.unwrapped
    # Before Gymnasium 1.4, runners of one env class shared one metadata dict, so the newest overwrote the others'.
    if envs.metadata is base.metadata and isinstance(getattr(base, "autoreset_mode", None), AutoresetMode):
        return base.autoreset_mode  # type: ignore[attr-defined,no-any-return]
    if envs.metadata is gym.vector.VectorEnv.metadata:  # ALE writes its own mode there, for all to inherit
        return None
    mode = envs.metadata.get("autoreset_mode")
    return None if mode is None else AutoresetMode(mode)


def final_obs_key(info: Info) -> str | None:
    """Gymnasium's name, its name before 1.0, or that of SB3 and SuperSuit."""
    return next((key for key in ("final_obs", "final_observation", "terminal_observation") if key in info), None)


def final_rows(layout: Layout, final_obs: Any, rows: np.ndarray) -> Any:
    """A batch of some final observations: from a whole batch, a column of objects, or a dict of columns."""
    if isinstance(final_obs, dict):
        return layout.stack([infos.row(final_obs, row) for row in rows.tolist()])
    if isinstance(final_obs, np.ndarray) and final_obs.dtype != object:
        return layout.leaves[0].conform(final_obs[rows], rows.shape)
    return layout.stack([final_obs[row] for row in rows])


def fixed_seed(envs: Any) -> int | None:
    """That of the first env, where no reset can change it."""
    if not is_a(envs.unwrapped, "envpool", "GymnasiumEnvPoolMixin"):
        return None
    config = envs.unwrapped.config
    return int((config["env_seed"] or [config["seed"]])[0])


def driven(envs: Any, mode: AutoresetMode) -> Driven:
    if is_a(envs.unwrapped, "ale_py", "AtariVectorEnv"):
        return Atari(envs, mode)
    if is_a(envs.unwrapped, "envpool", "GymnasiumEnvPoolMixin"):
        return EnvPool(envs, mode)
    if type(envs.unwrapped).__module__.startswith("supersuit."):
        return SuperSuit(envs, mode)
    return (CartPoles if is_a(envs, "gymnasium", "CartPoleVectorEnv") else Driven)(envs, mode)


class Driven:
    """A vector env that keeps Gymnasium's rules. It may speak in tensors; here all is NumPy, and an info is a dict."""

    batch_size: int | None = None  # of a first-ready env, whose results have only so many rows
    plays_on = False  # whether an episode can end without a reset
    resets_some = True  # by `reset_mask`, as far as is known without trying

    def __init__(self, envs: Any, mode: AutoresetMode) -> None:
        self.envs, self.mode, self._observations = envs, mode, Layout(envs.single_observation_space)
        self.rows: Rows = slice(None)  # the envs of the last result
        self.convert: Callable[..., Any] | None = None  # to the type of its observations, if that is not NumPy's
        self.dtypes: list[Any] = []  # of its observations' leaves, where those are not NumPy's
        self._reset_next = np.zeros(envs.num_envs, bool)
        self.taps = _taps(envs)

    def reset(self, seed: Any, options: Any) -> tuple[Any, Info]:
        obs, info = self._reset(seed, options)
        parts = self._observations.flatten(obs)
        fixed = [part for leaf, part in zip(self._observations.leaves, parts, strict=True) if leaf.fixed]
        self.convert = next(filter(None, map(_converter, fixed)), None)
        self.dtypes = [part.dtype if _converter(part) else None for part in parts]
        info = self._plain_info(info)
        self._reset_next[:] = True  # a first-ready env has yet to give the other rows
        self._reset_next[self.rows] = False
        return self._plain(obs), info

    def reset_some(self, mask: np.ndarray, before: Any = None) -> tuple[Any, Info]:
        """The results have a row for each env that is reset. The others' observations must stay as `before`."""
        others = None if before is None else self._leaves(before, ~mask)
        obs, info = self.envs.reset(options={"reset_mask": mask.copy()})
        rows, obs = np.flatnonzero(mask), self._plain(obs)
        if others is not None and self._leaves(obs, ~mask) != others:
            raise ValueError(
                f"{self.envs} ignores options['reset_mask'], so its envs cannot be reset in the step that ends their "
                "episodes. Make it honour that option, or leave autoreset_mode at its own"
            )
        self._reset_next[rows] = False
        return self._observations.take(obs, rows), infos.take(self._plain_info(info), rows)

    def step(self, actions: Any) -> tuple[Any, ...]:
        """The env may keep or change `actions`."""
        for _, tap in self.taps:
            tap.total = 0.0
        obs, reward, terminated, truncated, info = self._step(self.converted(actions))
        terminated, truncated = np.asarray(to_numpy(terminated), bool), np.asarray(to_numpy(truncated), bool)
        return self._plain(obs), np.asarray(to_numpy(reward)), terminated, truncated, self._plain_info(info)

    def kinds(self, result: tuple[Any, ...]) -> np.ndarray:
        """The `Kind` of each row of a step's result. Call it once after every step, or never."""
        kinds = self._reset_next[self.rows].astype(np.int8)  # STEP is 0, and FILLER 1
        self._reset_next[self.rows] = self.mode is AutoresetMode.NEXT_STEP and result[2] | result[3]
        return kinds

    def unscaled(self, rewards: np.ndarray) -> np.ndarray:
        """The last step's `rewards`, as they were before any NormalizeReward."""
        beneath = rewards.astype(np.float64)
        for rows, tap in self.taps:
            beneath[rows] = tap.read(beneath[rows].shape)
        return beneath

    def seeded(self, ids: range, seeds: Sequence[int | None], threads: int | None) -> Any:
        """Get ready for a reset with a seed or None for each env. Returns the `seed` that it is to be given."""
        if (first := seeds[0]) is not None and list(seeds) == list(range(first, first + len(seeds))):
            return first
        if all(seed is None for seed in seeds):
            return None
        return int(np.random.SeedSequence([0 if one is None else one + 1 for one in seeds]).generate_state(1)[0] >> 1)

    def renumber(self, info: Info, first: int) -> None:
        """Where the library puts env ids into an info, make them count from `first`."""

    def converted(self, value: Any) -> Any:
        """With its arrays of numbers in the env's own kind of tensor."""
        return value if self.convert is None else _mapped(self._converted, value)

    def _leaves(self, obs: Any, mask: np.ndarray) -> list[bytes]:
        parts = zip(self._observations.leaves, self._observations.flatten(obs), strict=True)
        return [np.asarray(part, leaf.dtype)[mask].tobytes() for leaf, part in parts if leaf.fixed]

    def _first_ready(self, size: int) -> None:
        if 0 < size < self.envs.num_envs:
            self.batch_size = size
            if self.envs is not self.envs.unwrapped:
                raise ValueError(f"{self.envs} wraps an env with batch_size={size}, but wrappers know only whole steps")

    def _converted(self, value: Any) -> Any:
        numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return self.convert(value) if numbers and self.convert else value

    def _reset(self, seed: Any, options: Any) -> tuple[Any, Any]:
        return self.envs.reset(seed=seed, options=options)  # type: ignore[no-any-return]

    def _step(self, actions: Any) -> tuple[Any, ...]:
        return self.envs.step(actions)  # type: ignore[no-any-return]

    def _plain(self, value: Any) -> Any:
        return value if self.convert is None else _mapped(to_numpy, value)

    def _plain_info(self, info: Any) -> Info:
        info = self._plain(info)
        if self.batch_size:
            self.rows = vars(self.envs.unwrapped)[_IDLE] = info["env_id"].astype(np.intp)
        return infos.from_rows(enumerate(info), len(info)) if isinstance(info, list) else info  # as DictInfoToList's


class CartPoles(Driven):
    """Gymnasium's batch of them ignores `reset_mask`. This does to some rows what its own autoreset does."""

    def reset_some(self, mask: np.ndarray, before: Any = None) -> tuple[Any, Info]:
        envs = self.envs
        envs.state[:, mask] = starts = envs.np_random.uniform(envs.low, envs.high, (4, mask.sum()))
        envs.steps[mask], envs.prev_done[mask], self._reset_next[mask] = 0, False, False
        return starts.T.astype(np.float32), {}


class SuperSuit(Driven):
    """It writes a reset's info over that of the last step. Only the keys that resets do not have are that step's."""

    def reset(self, seed: Any, options: Any) -> tuple[Any, Info]:
        obs, info = super().reset(seed, options)
        self._reset_keys = {key for key, _, _ in infos.columns(info)}
        return obs, info

    def step(self, actions: Any) -> tuple[Any, ...]:
        *outcome, info = super().step(actions)
        if (ended := info.get("_terminal_observation")) is not None:
            own = {key for key, _, _ in infos.columns(info)} - self._reset_keys - {"terminal_observation"}
            last, rows = infos.only(info, own), np.flatnonzero(ended)
            going_on = [(~ended, infos.take(last, np.flatnonzero(~ended)))]
            info = infos.only(info, self._reset_keys | {"terminal_observation"}) | infos.joined(going_on, len(ended))
            info |= {"final_info": infos.joined([(rows, infos.take(last, rows))], len(ended)), "_final_info": ended}
        return *outcome, info


class Atari(Driven):
    """ALE's vector env. Under `life_loss_info` it reports a lost life as `terminated`, and plays on without a reset.

    It does not show that option, but its frame counters tell which envs a step has reset.
    """

    plays_on = True
    resets_some = False  # it can, but only the next step would show which envs need it

    def __init__(self, envs: Any, mode: AutoresetMode) -> None:
        super().__init__(envs, mode)
        self._first_ready(envs.unwrapped.batch_size)
        self._began, self._lives = np.zeros((2, envs.num_envs), np.int64)
        self._open = np.zeros(envs.num_envs, bool)

    def reset(self, seed: Any, options: Any) -> tuple[Any, Info]:
        obs, info = super().reset(seed, options)
        self._note(info)
        return obs, info

    def kinds(self, result: tuple[Any, ...]) -> np.ndarray:
        """Under SameStep, this also completes the result's info."""
        obs, _, terminated, _, info = result
        lives, was_open = self._lives[self.rows].copy(), self._open[self.rows]
        kinds, was_reset = super().kinds(result), self._note(info)
        if self.mode is AutoresetMode.NEXT_STEP:
            kinds[was_open & ~was_reset] = Kind.STEP
            # Only the next step shows whether a lost life ends the game, so that step needs a real action.
            self._open[self.rows] = lost_life = terminated & (info["lives"] > 0) & (info["lives"] < lives)
            kinds[lost_life] = Kind.OPEN_END
        elif (played_on := terminated & ~was_reset).any():
            info["final_obs"][played_on] = obs[played_on]  # ALE leaves these rows unwritten
            own = {key: column for key, column in info.items() if key != "final_obs"}
            info["final_info"] = infos.joined([(played_on, infos.take(own, played_on))], len(obs))
            info["_final_info"] = played_on
        return kinds

    def seeded(self, ids: range, seeds: Sequence[int | None], threads: int | None) -> Any:
        return np.array([-1 if seed is None else seed % _SEED_LIMIT for seed in seeds])

    def renumber(self, info: Info, first: int) -> None:
        info["env_id"] = info["env_id"] + first

    def _note(self, info: Info) -> np.ndarray:
        """Returns the mask of the rows whose game began at another frame than the last one."""
        began = info["frame_number"] - info["episode_frame_number"]
        was_reset = began != self._began[self.rows]
        self._began[self.rows], self._lives[self.rows] = began, info["lives"]
        return was_reset  # type: ignore[no-any-return]

    def _reset(self, seed: Any, options: Any) -> tuple[Any, Any]:
        base, self._open[:] = self.envs.unwrapped, False
        if self.batch_size and _IDLE in vars(base):  # a reset of envs in flight crashes ALE
            if base.num_envs % self.batch_size:
                raise ValueError(
                    f"ALE cannot reset envs that are in flight, and with batch_size={self.batch_size} some of its "
                    f"{base.num_envs} always are. Make a new one, or choose a batch_size that divides num_envs"
                )
            for _ in range(base.num_envs // self.batch_size - 1):
                base.recv()
        return super()._reset(seed, options)

    def _step(self, actions: Any) -> tuple[Any, ...]:
        return super()._step(np.asarray(actions).astype(self.envs.single_action_space.dtype, casting="same_kind"))


class EnvPool(Driven):
    """Its seeds and threads are fixed at construction, so a pool that is ours to replace is made again for others."""

    def __init__(self, envs: Any, mode: AutoresetMode) -> None:
        super().__init__(envs, mode)
        self._config = envs.unwrapped.config
        self.resets_some = envs is envs.unwrapped  # it then gives only those rows, which no wrapper expects
        self._first_ready(self._config["batch_size"])

    def reset_some(self, mask: np.ndarray, before: Any = None) -> tuple[Any, Info]:
        self._reset_next[mask] = False
        return self.envs.reset(options={"reset_mask": mask})  # type: ignore[no-any-return]

    def seeded(self, ids: range, seeds: Sequence[int | None], threads: int | None) -> None:
        """Env i gets the seed that it was made with, plus its new one, less i. So `seed=0` changes none."""
        old, config = self.envs.unwrapped, dict(self._config)
        config["num_threads"] = config["num_threads"] or threads or 0
        if any(seed is not None for seed in seeds):
            made = config["env_seed"] or range(config["seed"], config["seed"] + len(ids))
            each = zip(made, seeds, ids, strict=True)
            config["env_seed"] = [own if seed is None else (own + seed - i) % _SEED_LIMIT for own, seed, i in each]
        elif old.config["num_threads"] == config["num_threads"]:
            return
        pool = type(old)(type(old.spec)(old.spec.gen_config(**config)))
        vars(pool).update({name: value for name, value in vars(old).items() if name.startswith("_render")})
        if layers := list(wrappers(self.envs)):
            layers[-1].env = pool
            self.taps = _taps(self.envs)
        else:
            self.envs = pool

    def renumber(self, info: Info, first: int) -> None:
        for columns in (info, info["players"]):
            columns["env_id"] = columns["env_id"] + first

    def _reset(self, seed: Any, options: Any) -> tuple[Any, Any]:
        pool, size, seed = self.envs, self.batch_size, None if seed == fixed_seed(self.envs) else seed
        if not size:
            return super()._reset(seed, options)
        if options:
            raise ValueError(f"EnvPool takes no reset options, got {options!r}")
        if seed is not None:
            pool.seed(seed)  # which only warns that seeds go to envpool.make
        if _IDLE in vars(pool):
            self._land()
        pool.async_reset()
        return pool.recv(reset=True)  # type: ignore[no-any-return]

    def _land(self) -> None:
        """Wait for the envs in flight. Results come only in whole batches, so idle envs step to fill the last."""
        pool, size = self.envs, self._config["batch_size"]
        batches, rest = divmod(pool.num_envs - size, size)
        for _ in range(batches):
            pool.recv()
        if rest:
            actions = Layout(pool.single_action_space)
            pool.step(actions.batch(actions.empty(size - rest)), vars(pool)[_IDLE][: size - rest])

    def _step(self, actions: Any) -> tuple[Any, ...]:
        if not self.batch_size:
            return super()._step(actions)
        return self.envs.step(actions, self.rows)  # type: ignore[no-any-return]


def _taps(envs: Any) -> list[tuple[Any, Tap]]:
    """Each with the rows that it is for. The innermost come last."""
    base = envs.unwrapped
    if isinstance(base, gym.vector.AsyncVectorEnv) and any(base.call("has_wrapper_attr", "return_rms")):
        raise ValueError(
            "AsyncVectorEnv does not give the rewards from beneath its envs' NormalizeReward, so episode_returns would "
            "be false. Put vecenv.ShmemVectorEnv in its place, or use the vector NormalizeReward"
        )
    within = base.envs if isinstance(base, gym.vector.SyncVectorEnv) else ()
    return [(rows, tap) for rows, env in [(..., envs), *enumerate(within)] if (tap := Tap.of(env))]


def _converter(example: Any) -> Callable[..., Any] | None:
    """A function that copies a NumPy array to the library and device of `example`; None if that is NumPy."""
    if is_tensor(example):
        return functools.partial(_to_torch, device=example.device)
    if isinstance(example, np.ndarray) or not hasattr(example, "__array_namespace__"):
        return None
    return functools.partial(example.__array_namespace__().asarray, device=example.device, copy=True)


def _to_torch(array: np.ndarray, **options: Any) -> Any:
    return sys.modules["torch"].from_numpy(array.copy()).to(**options)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` on each array of a batch or an info, and on those within a column of objects."""
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, item) for item in value])
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        return object_array([_mapped(function, item) for item in value])
    return function(value)

"""Stable-Baselines3: `vec_env_cls=VecEnv` and `replay_buffer_class=ReplayBuffer`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecenv import arguments, buffers
from vecenv.buffers.sampling.hindsight import ACHIEVED, DESIRED, plan_of
from vecenv.data.layout import Layout, object_array
from vecenv.envs.batch import Batched
from vecenv.integrations import adapting
from vecenv.runner.backends import env_factories
from vecenv.runner.inputs import check_factories

arguments.require("stable_baselines3", "sb3", "vecenv.integrations.sb3")

from stable_baselines3.common import buffers as sb3_buffers  # noqa: E402
from stable_baselines3.common import type_aliases, vec_env  # noqa: E402

__all__ = ["ReplayBuffer", "VecEnv"]

_INFO = "info"  # the column that holds each step's whole dict

Indices = int | Iterable[int] | None

# Options of vecenv.ReplayBuffer, with the reason that SB3's training loop cannot drive each.
_UNDRIVEN = {
    "sampler": "SB3 neither updates priorities nor weights its loss",
    "limiter": "SB3 adds and samples in one thread, so a wait would never end",
    "max_uses": "SB3 cannot wait for new rows when the old ones are used up",
    "max_staleness": "SB3 never advances the buffer's version",
    "info_keys": "SB3's samples have no place for infos",
    "reward_space": "SB3's algorithms learn from one reward a step",
    "on_evict": "save_replay_buffer would lose the callback",
}


class VecEnv(vec_env.VecEnv):
    """SB3's vector API over a vecenv runner, with the same results as `DummyVecEnv`.

    `backend` and `options` are those of `vecenv.make`. `start_method` is `SubprocVecEnv`'s name for `context`.
    A `vecenv.Batched` may take the place of `env_fns`, with `num_envs`.

    Notes:
    - It converts envs of the old gym itself, with the extra `shimmy`, and refuses vector rewards and `autoreset_mode`.
    - `info_keys` always keeps "episode" and "is_success". `indices` name each env at most once.
    - To reach an inner env, call `env_method("set_wrapper_attr", name, value)`; only `set_attr` is repeated on an env
      that is restarted. `Monitor` does not log an episode that is lost. For a `Batched`, log with `VecMonitor`.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gym.Env[Any, Any]]] | Batched,
        start_method: str | None = None,
        *,
        num_envs: int | None = None,
        backend: str = "shmem",
        **options: Any,
    ) -> None:
        if isinstance(env_fns, Batched):
            if num_envs is None:
                raise TypeError(f"say how many envs there are: VecEnv({env_fns}, num_envs=64)")
            env_fns = env_factories(env_fns, num_envs, env_kwargs=options.pop("env_kwargs", None))
        elif num_envs is not None:
            raise TypeError(f"num_envs={num_envs} goes only with a vecenv.Batched. Leave it out")
        if start_method is not None and options.setdefault("context", start_method) != start_method:
            raise ValueError(f"give either start_method={start_method!r} or context={options['context']!r}, not both")
        if (keys := arguments.info_key_set(options.get("info_keys", "all"))) is not None:
            options["info_keys"] = keys | {"episode", "is_success"}  # what SB3's logs are made of
        factories = [
            one if isinstance(one, Batched) else functools.partial(adapting.converting_old_gym, one)
            for one in check_factories(env_fns)
        ]
        self._runner = runner = adapting.start(factories, backend, AutoresetMode.SAME_STEP, options)
        self._calls = runner.calls
        try:
            if shape := runner.single_reward_space.shape:
                raise TypeError(
                    f"SB3 takes one number as a reward, but the env's reward_space has shape {shape}. Make one of "
                    "them in a wrapper, such as MO-Gymnasium's LinearReward or gymnasium.wrappers.TransformReward"
                )
            super().__init__(runner.num_envs, runner.single_observation_space, runner.single_action_space)
        except BaseException:
            runner.close()
            raise
        self.metadata = {key: value for key, value in runner.metadata.items() if key != "autoreset_mode"}

    def reset(self) -> Any:
        seeds, options = self._seeds, [one or None for one in self._options]
        if len(options) != self.num_envs:
            raise ValueError(f"set_options needs one dict for each of {self.num_envs} envs, got {self._options!r}")
        if all(one is options[0] for one in options):
            obs, info = self._runner.reset(seed=seeds, options=options[0])
            self.reset_infos = adapting.own_infos(info, self.num_envs)
        else:
            self._runner.stepper.settle()
            layout = Layout(self.observation_space)
            values: list[Any] = []
            for i, one in enumerate(options):
                obs, info = self._runner.reset(seed=[seeds[i]], options=one, env_ids=[i])
                values.extend(layout.values(layout.flatten(obs), 1))
                (self.reset_infos[i],) = adapting.own_infos(info, 1)
            obs = layout.stack(values)
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._runner.step_async(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        obs, reward, terminated, truncated, info = self._runner.step_wait()
        dones, infos = terminated | truncated, adapting.own_infos(info, self.num_envs)
        for own in infos:
            own["TimeLimit.truncated"] = False
        for i in dones.nonzero()[0].tolist():
            # SB3 wants the last step's info here, and the reset's apart.
            self.reset_infos[i] = own = infos[i]
            del own["TimeLimit.truncated"]
            ending = {"TimeLimit.truncated": not terminated[i], "terminal_observation": own.pop("final_obs")}
            infos[i] = own.pop("final_info", {}) | ending
        return obs, reward.astype(np.float32), dones, infos

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """As the runner's `close`."""
        self._runner.close(timeout, terminate)

    def get_images(self) -> list[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            raise RuntimeError(f"images need envs made with render_mode='rgb_array', but it is {self.render_mode!r}")
        return list(self._runner.render())

    def has_attr(self, attr_name: str) -> bool:
        return self._runner.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return list(self._calls.apply(self._ids(indices), attr_name, adapting.get_attr, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """As in SB3, this sets the outermost wrapper's attribute, which an inner env does not see."""
        self._calls.assign(self._ids(indices), attr_name, adapting.set_outermost, value, broadcast=True)

    def env_method(self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any) -> list[Any]:
        ids = self._ids(indices)
        return list(self._calls.apply(ids, method_name, adapting.call_method, method_name, args, kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        return list(self._calls.apply(self._ids(indices), "env_is_wrapped", adapting.is_wrapped, wrapper_class))

    def _ids(self, indices: Indices) -> list[int] | None:
        """SB3 indexes a list, so -1 is the last env."""
        if indices is None:
            return None
        listed, count = indices if isinstance(indices, Iterable) else [indices], self.num_envs
        return [arguments.integer("indices", i, -count, count - 1) % count for i in listed]


class ReplayBuffer(sb3_buffers.ReplayBuffer):
    """SB3's replay API over a `vecenv.ReplayBuffer`, which stores each observation once. Dict observations work too.

    Give the keyword arguments in `replay_buffer_kwargs`. `frame_stack` is the `n_stack` of `VecFrameStack`, or a dict
    of it by key. `n_steps` above 1 needs the model's `gamma`. Without `seed`, the model's seed decides the draws.
    With a `vecenv.Hindsight`, it takes the place of `HerReplayBuffer`. Its functions get each step's info, unless
    `copy_info_dict` is False.

    Notes:
    - `stack_axis` is 0 by default, as for vectors and for images once SB3 has transposed them. Goals cannot be stacked.
    - With `VecNormalize` outside the stack, each episode's last observation is stored whole, with a warning.
      `VecNormalize` scales and clips an n-step sum, and not each term.
    - `save_replay_buffer` pickles a copy in memory, even of frames in a `directory`, for the same number of envs.
    - The rescaled actions of an integer Box are kept as float32, where SB3's buffer cuts them to -1, 0 and 1.
    - SB3's loop cannot drive `sampler`, `limiter`, `max_uses`, `max_staleness`, `info_keys` or `on_evict`, so those are
      refused, as is `optimize_memory_usage`. There are no `observations` or `actions` arrays: use `sample`.
    """

    hindsight: buffers.Hindsight | None = None  # also for a pickle that has none
    copy_info_dict = False

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        frame_stack: int | Mapping[str, int] | None = None,
        stack_axis: int | Mapping[str, int] | None = None,
        compress: bool = False,
        directory: Any = None,
        n_steps: int = 1,
        gamma: float | None = None,
        seed: int | None = None,
        hindsight: buffers.Hindsight | None = None,
        copy_info_dict: bool = True,
        **others: Any,
    ) -> None:
        _refuse(optimize_memory_usage, others)
        self.n_steps = arguments.integer("n_steps", n_steps)
        if gamma is None and self.n_steps > 1:
            raise ValueError(f"n_steps={n_steps} needs the model's gamma too: add gamma to replay_buffer_kwargs")
        self.gamma = 1.0 if gamma is None else arguments.number("gamma", gamma, 0, 1)
        # As in SB3, `buffer_size`, `pos` and `size()` count calls of `add`, not transitions.
        size = max(arguments.integer("buffer_size", buffer_size) // arguments.integer("n_envs", n_envs), 1)
        # Past SB3's ReplayBuffer, which would allocate its arrays.
        sb3_buffers.BaseBuffer.__init__(self, size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        stored_space = _with_frame_axes(observation_space, frame_stack, stack_axis)
        self._layout = Layout(stored_space)
        if hindsight is not None:
            _require_goals(hindsight, Layout(observation_space), self._layout)
            hindsight = _as_sb3_calls(hindsight, isinstance(observation_space[ACHIEVED], spaces.Discrete))  # type: ignore[index]
        if not isinstance(copy_info_dict, bool):
            raise TypeError(f"copy_info_dict must be True or False, got {copy_info_dict!r}")
        self.hindsight, self.copy_info_dict = hindsight, copy_info_dict and hindsight is not None
        self._shapes = [self.obs_shape[leaf.path[0]] if leaf.path else self.obs_shape for leaf in self._layout.leaves]
        # SB3 stores actions flat, and those of a Box rescaled to [-1, 1], which no integer dtype holds.
        rescaled = isinstance(action_space, spaces.Box) and np.dtype(action_space.dtype).kind != "f"
        self._buffer = buffers.ReplayBuffer(
            size * n_envs,
            stored_space,
            spaces.Box(
                0, 1, (self.action_dim,), np.float32 if rescaled else self._maybe_cast_dtype(action_space.dtype)
            ),
            frame_stack=dict(frame_stack) if isinstance(frame_stack, Mapping) else frame_stack,
            stack_axis=dict(stack_axis) if isinstance(stack_axis, Mapping) else stack_axis,
            compress=compress,
            directory=directory,
            info_keys=[_INFO] if self.copy_info_dict else (),
            seed=int(np.random.randint(2**31)) if seed is None else seed,  # the model has just seeded np.random
        )

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Any]
    ) -> None:
        if np.size(done) != self.n_envs:
            raise ValueError(
                f"this replay buffer was made for n_envs={self.n_envs}, but got a step of {np.size(done)} envs. After "
                f"load_replay_buffer, give the model {self.n_envs} envs, or leave the old buffer out"
            )
        done = np.asarray(done, bool).reshape(self.n_envs)
        truncated = np.zeros_like(done)
        if self.handle_timeout_termination:
            for i in done.nonzero()[0].tolist():
                truncated[i] = infos[i].get("TimeLimit.truncated", False)
        action, reward = np.reshape(action, (self.n_envs, self.action_dim)), np.reshape(reward, self.n_envs)
        next_info = (
            {_INFO: object_array([_without_observation(info) for info in infos])} if self.copy_info_dict else None
        )
        step = self._stored(obs), action, reward, self._stored(next_obs), done ^ truncated, truncated
        self._buffer.add(*step, next_info=next_info)
        self.pos: int = (self.pos + 1) % self.buffer_size
        self.full: bool = self.full or self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """`env` is the model's `VecNormalize`, if it has one."""
        batch = self._buffer.sample(batch_size, n_step=self.n_steps, gamma=self.gamma, hindsight=self.hindsight)
        fields = [
            self._tensors(batch.obs, env),
            self._tensor(batch.action),
            self._tensors(batch.next_obs, env),
            self._tensor(batch.terminated.astype(np.float32)[:, None]),
            self._tensor(self._normalize_reward(batch.reward[:, None], env)),
        ]
        if self.n_steps > 1:
            fields.append(self._tensor(batch.discount[:, None]))
        kind = type_aliases.DictReplayBufferSamples if self._layout.nested else type_aliases.ReplayBufferSamples
        return kind(*fields)

    def reset(self) -> None:
        super().reset()
        self._buffer.clear()

    def _stored(self, obs: Any) -> Any:
        layout = self._layout
        parts = zip(layout.leaves, layout.flatten(obs), strict=True)
        return layout.unflatten([np.reshape(part, (self.n_envs, *leaf.shape)) for leaf, part in parts])

    def _tensors(self, obs: Any, env: Any) -> Any:
        layout = self._layout
        parts = zip(self._shapes, layout.flatten(obs), strict=True)
        obs = self._normalize_obs(layout.unflatten([part.reshape(len(part), *shape) for shape, part in parts]), env)
        return layout.unflatten([self._tensor(part) for part in layout.flatten(obs)])

    def _tensor(self, array: np.ndarray) -> Any:
        return self.to_torch(np.ascontiguousarray(array), copy=False)  # a batch is already a copy


def _without_observation(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key != "terminal_observation"}


def _refuse(optimize_memory_usage: bool, others: dict[str, Any]) -> None:
    if optimize_memory_usage:
        raise ValueError("optimize_memory_usage=True is not needed: each observation is stored once. Leave it out")
    for name, value in others.items():
        if name in _UNDRIVEN:
            raise ValueError(
                f"{name}={value!r} cannot be used: {_UNDRIVEN[name]}. Leave it out, or use vecenv.ReplayBuffer in a "
                "training loop of your own"
            )
        known = ", ".join(["handle_timeout_termination", *(ReplayBuffer.__init__.__kwdefaults__ or ())])
        raise TypeError(f"unknown option {name}={value!r} in replay_buffer_kwargs. The options are {known}")


def _require_goals(hindsight: Any, own: Layout, stored: Layout) -> None:
    plan_of(hindsight, own, 1)
    for leaf, held in zip(own.leaves, stored.leaves, strict=True):
        if leaf.name in (ACHIEVED, DESIRED) and leaf.shape != held.shape:
            raise ValueError(f"hindsight cannot be used with a frame_stack of {leaf.name!r}; name only the other keys")


def _as_sb3_calls(hindsight: buffers.Hindsight, discrete: bool) -> buffers.Hindsight:
    """SB3's envs expect what `HerReplayBuffer` gives: a dict for each row's info, and Discrete goals as [rows, 1]."""

    def wrapped(function: Any) -> Any:
        def call(achieved: Any, desired: Any, info: dict[str, Any]) -> Any:
            infos = object_array(info[_INFO] if _INFO in info else [{} for _ in achieved])
            return (
                function(achieved[:, None], desired[:, None], infos) if discrete else function(achieved, desired, infos)
            )

        return call

    terminated_fn = None if hindsight.terminated_fn is None else wrapped(hindsight.terminated_fn)
    return dataclasses.replace(hindsight, reward_fn=wrapped(hindsight.reward_fn), terminated_fn=terminated_fn)


def _with_frame_axes(space: spaces.Space[Any], frame_stack: Any, stack_axis: Any) -> spaces.Space[Any]:
    """A leaf that is stacked on another axis than the first stays as it is."""
    layout = Layout(space)
    depths = frame_stack if isinstance(frame_stack, Mapping) else {leaf.name: frame_stack for leaf in layout.leaves}
    axes = stack_axis if isinstance(stack_axis, Mapping) else {leaf.name: stack_axis for leaf in layout.leaves}
    depths = {name: depth for name, depth in depths.items() if not axes.get(name)}
    return layout.rebuilt([_with_frame_axis(leaf.space, depths.get(leaf.name)) for leaf in layout.leaves])


def _with_frame_axis(space: spaces.Space[Any], frame_stack: Any) -> spaces.Space[Any]:
    """`VecFrameStack` joins frames end to end: 4 RGB frames are (12, h, w). The buffer takes them as (4, 3, h, w)."""
    if frame_stack is None:
        return space
    depth = arguments.integer("frame_stack", frame_stack)
    if not isinstance(space, spaces.Box) or not space.shape or space.shape[0] % depth:
        return space  # the buffer refuses it, and says why
    shape = (depth, space.shape[0] // depth, *space.shape[1:])
    return spaces.Box(space.low.reshape(shape), space.high.reshape(shape), dtype=space.dtype.type)

"""Policy -> envs -> buffer, in the caller's process."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from vecenv import arguments
from vecenv.collection import memory, probing, resuming
from vecenv.collection.base import Collecting, checked_reset_seed
from vecenv.collection.driver import Driver
from vecenv.data.packing import snapshot
from vecenv.runner import VectorEnv

_CHECK_SECONDS = 0.05  # between two of `poll`'s checks that the workers live
_started: weakref.WeakValueDictionary[int, Collector] = weakref.WeakValueDictionary()  # by the id of its innermost envs


class Collector(Collecting):
    """Steps any Gymnasium vector env with `policy`, and writes the transitions to `buffer`.

    `policy(obs)` returns a batch of actions or a `Decision`; None acts at random, from `seed`. With `pass_context` the
    call is `policy(obs, context)`. With `wait_num`, each batch is the first `wait_num` envs to finish. With `groups`,
    the policy decides for one of that many fixed sets of envs while the others step.

    `initial_state` is one env's recurrent state, which is then kept for the policy in `context.state`. With `chunk`,
    the policy returns that many actions or more for each row, and the first `chunk` are played open loop.
    `autoreset_mode` is for a vector env that does not declare its own.

    Notes:
    - While it collects, the envs are its alone: a second `collect`, or a step from elsewhere, is a `RuntimeError`.
    - Its resets pass the options of `envs.set_reset_options`, unless `reset` is given others.
    - `wait_num` and `groups` exclude each other, and make "Disabled" act as "NextStep". Under "SameStep" a group's
      batches have one shape, which is the same for all groups if their number divides that of the envs.
    - Steps that a limiter held back go to the old buffer, past its limiter, when another is assigned.
      `buffer.load_state_dict` discards them. Either way the episodes go on, in new segments.
    - A recurrent policy that takes over from random actions starts fresh episodes.
    - A chunk goes on from one `collect` to the next. Envs that step only as a whole do not wait for a full batch.
    - An `action_mask` has a 0 or 1 for each option, nested as the action is or as the space's `sample` takes it. A
      space with a `sample` of its own is sampled inside its env, which costs a round trip each step.
    """

    _KIND = "Collector"

    def __init__(
        self,
        envs: gym.vector.VectorEnv,
        policy: Callable[..., Any] | None = None,
        buffer: Any = None,
        *,
        seed: int | None = None,
        wait_num: int | None = None,
        groups: int = 1,
        pass_context: bool = False,
        initial_state: Any = None,
        chunk: int | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        if not isinstance(envs, gym.vector.VectorEnv):
            raise TypeError(f"envs must be a gymnasium.vector.VectorEnv, such as vecenv.make gives, got {envs!r}")
        memory.require_state(initial_state)
        traits = probing.traits_of(envs, autoreset_mode)
        groups = 1 if groups is None else arguments.integer("groups", groups, 1, envs.num_envs)
        if groups > 1 and wait_num is not None:
            raise ValueError(f"give either groups={groups} or wait_num={wait_num}, not both: each picks the batches")
        chunk = None if chunk is None else arguments.integer("chunk", chunk)
        if groups > 1 and chunk is not None:
            raise ValueError(f"groups={groups} cannot have chunk={chunk}. To decide while others step, use wait_num")
        wait_num = None if wait_num is None else arguments.integer("wait_num", wait_num, 1, envs.num_envs)
        seed = None if seed is None else arguments.integer("seed", seed, 0)
        probing.require_seedable(envs, seed)
        self._driver = Driver(
            envs,
            traits,
            policy,
            seed=seed,
            wait_num=wait_num,
            groups=groups,
            pass_context=pass_context,
            initial_state=initial_state,
            chunk=chunk,
        )
        self._states = resuming.CollectorStates(self._driver)
        super().__init__(self._driver, seed, getattr(envs.unwrapped, "max_restarts", 0))
        self._warned = False
        self._next_check = 0.0
        self.buffer = buffer

    @property
    def envs(self) -> Any:
        """The vector env that it steps."""
        return self._driver.envs

    @envs.setter
    def envs(self, envs: Any) -> None:
        raise AttributeError("a Collector keeps its envs. Make another for these, with the same policy and buffer")

    @property
    def policy(self) -> Callable[..., Any] | None:
        """What decides, or None for random actions. It can be assigned."""
        return self._driver.policy

    @policy.setter
    def policy(self, policy: Callable[..., Any] | None) -> None:
        self._driver.policy = policy

    @property
    def buffer(self) -> Any:
        """Where the rows go, or None. It can be assigned."""
        return self._driver.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        if buffer is not None and not hasattr(buffer, "writer"):
            raise TypeError(f"buffer must be a vecenv.ReplayBuffer, a vecenv.RolloutBuffer or None, got {buffer!r}")
        with self.paused():
            if self._driver.recorder.holds_steps:
                self._store_steps_in_hand()
            self._driver.buffer = buffer
            self._warned = self._warned or probing.warn_of_old_scales(self.envs, buffer)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        """Start fresh episodes in all envs. The episodes under way stay in the buffer, cut where they are."""
        seed = checked_reset_seed(seed, options)
        self._require_own_envs("reset")
        probing.require_seedable(self.envs, seed)
        recorded = [options] * self.envs.num_envs if isinstance(options, dict) else options
        with self.paused():
            self._driver.reset(seed, options, snapshot(recorded) if isinstance(recorded, (list, tuple)) else None)

    def _start(self, stopping: bool = False) -> None:
        _started[id(self.envs.unwrapped)] = self
        super()._start(stopping)

    def _require_stopped(self, verb: str) -> None:
        self._require_own_envs(verb)
        super()._require_stopped(verb)

    def _require_own_envs(self, verb: str) -> None:
        other = _started.get(id(self.envs.unwrapped), self)
        if other is not self and other._background is not None:  # noqa: SLF001  of the same class
            raise RuntimeError(
                f"cannot {verb}: another Collector steps these envs in the background. Call its stop() first, or "
                "make other envs"
            )

    def _require_jobs(self) -> None:
        self._driver.require_subsets("run(jobs)")

    def _require_alive(self) -> None:
        runner, held = self.envs.unwrapped, self._driver.recorder.storing
        if held and isinstance(runner, VectorEnv) and time.monotonic() > self._next_check:
            runner.has_attr("step")  # any question finds a dead worker, on every backend
            self._next_check = time.monotonic() + _CHECK_SECONDS

    def _save(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        return self._states.save(self._collecting)

    def _loader(self, content: Mapping[str, Any], allow_pickle: bool) -> resuming.Loader:
        return self._states.loader(content, allow_pickle)

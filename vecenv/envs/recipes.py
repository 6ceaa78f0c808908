"""How `make` builds an env, and how a job's env is built in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vecenv.data.layout import Layout
from vecenv.envs import rewards
from vecenv.envs.results import BlockPlan
from vecenv.errors import SpaceMismatch


@dataclass(frozen=True, eq=False)
class Recipe:
    source: str | EnvSpec | Callable[..., Any]
    wrappers: Sequence[Callable[[Any], Any]] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self) -> Any:
        env = self.source(**self.kwargs) if callable(self.source) else gym.make(self.source, **self.kwargs)
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env

    @classmethod
    def like(cls, own: Any, source: Any) -> Recipe:
        """For another env than the factory `own` makes. It gets the same wrappers, and an id the same arguments too."""
        if not isinstance(own, cls):
            return cls(source)
        return cls(source, own.wrappers, {} if callable(source) else own.kwargs)

    @classmethod
    def makes(cls, own: Any, source: Any) -> bool:
        """Whether the factory `own` is known to make just that."""
        own = own.source if isinstance(own, cls) else own
        return bool(own == source or (isinstance(source, EnvSpec) and source == gym.registry.get(str(own))))


def require_fit(env: gym.Env[Any, Any], plan: BlockPlan, env_id: int, normalised: bool | None) -> None:
    """Close and refuse a job's env unless it has the runner's spaces. An observation's bounds may differ."""
    ours = plan.observations.space, plan.actions.space, plan.reward_shape
    its = env.observation_space, env.action_space, rewards.space_of(env).shape
    if _forms(its[0]) != _forms(ours[0]) or its[1:] != ours[1:]:
        problem = f"have the runner's observation space, action space and reward shape, {ours}, but {env} has {its}"
    elif normalised not in (None, rewards.Tap.of(env) is not None):
        problem = f"have a NormalizeReward just if the runner's has, which {env} does not. Give it in make's wrappers"
    else:
        return
    env.close()
    raise SpaceMismatch(f"env {env_id}, in construct: a job's env must {problem}", [env_id], "construct")


def _forms(space: gym.Space[Any]) -> dict[Any, Any]:
    leaves = Layout(space).leaves
    return {one.path: (one.shape, one.dtype) if isinstance(one.space, gym.spaces.Box) else one.space for one in leaves}

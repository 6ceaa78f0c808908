"""The torch policy of the benchmarks: a 256x256 MLP, behind a small CNN for each image. Its weights are seeded."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from vecenv.data.layout import Layout, Leaf

_WIDTH = 256
_SIDE = 80  # an image is thinned out until its shorter side is about this long
_SMALLEST_SIDE = 20  # that the two convolutions can take


class Policy:
    """Samples its actions, as in training: always taking the best would end CartPole's episodes at once."""

    def __init__(self, observation_space: Any, action_space: Any, table: list[Any], num_envs: int) -> None:
        """`table` has batches of actions, for a space that the network has no head for."""
        self._leaves, self._space = Layout(observation_space).leaves, action_space
        rng = np.random.default_rng(0)
        if isinstance(action_space, gym.spaces.Discrete):
            outputs, noise = int(action_space.n), rng.gumbel
        else:
            outputs, noise = math.prod(action_space.shape or ()), rng.normal
        self._noise = itertools.cycle(noise(size=(257, num_envs, outputs)).astype(np.float32))
        self._table = itertools.cycle(table)
        self._actions = Layout(action_space)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.network = _Network(self._leaves, outputs)

    def __call__(self, obs: Any) -> Any:
        """Actions for a batch in the space's own nesting."""
        return self.act([functools.reduce(operator.getitem, leaf.path, obs) for leaf in self._leaves])

    def act(self, columns: Sequence[Any]) -> Any:
        """Actions for an array or tensor of each leaf."""
        rows, space = len(columns[0]), self._space
        with torch.no_grad():
            drawn = self.network(columns).numpy() + next(self._noise)[:rows]
        if isinstance(space, gym.spaces.Discrete):
            return drawn.argmax(axis=1) + space.start
        if isinstance(space, gym.spaces.Box):
            return drawn.reshape(rows, *space.shape).clip(space.low, space.high).astype(space.dtype, copy=False)
        return self._actions.take(next(self._table), np.arange(rows))


class _Network(nn.Module):
    def __init__(self, leaves: Sequence[Leaf], outputs: int) -> None:
        super().__init__()
        self.images = nn.ModuleDict({str(i): _Eye(leaf.shape) for i, leaf in enumerate(leaves) if _is_image(leaf)})
        self._inputs = [
            (i, self.images[str(i)] if _is_image(leaf) else _flat) for i, leaf in enumerate(leaves) if leaf.fixed
        ]
        width = sum(encode(torch.zeros(1, *leaves[i].shape)).shape[1] for i, encode in self._inputs)
        self.mlp = nn.Sequential(
            nn.Linear(width, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, outputs)
        )

    def forward(self, columns: Sequence[Any]) -> Any:
        features = [encode(torch.as_tensor(columns[i])) for i, encode in self._inputs]
        return self.mlp(features[0] if len(features) == 1 else torch.cat(features, dim=1))


class _Eye(nn.Module):
    """The two convolutions of the first DQN, on an image with its channels first, last or absent."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._channels_last = len(shape) == 3 and shape[2] <= shape[0]
        self._stride = max(1, sorted(shape)[-2] // _SIDE)
        channels = 1 if len(shape) == 2 else shape[2 if self._channels_last else 0]
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()
        )

    def forward(self, batch: Any) -> Any:
        batch = batch[:, None] if batch.ndim == 3 else batch.permute(0, 3, 1, 2) if self._channels_last else batch
        return self.layers(batch[:, :, :: self._stride, :: self._stride].float() / 255)


def _flat(batch: Any) -> Any:
    return batch.reshape(len(batch), -1).float()


def _is_image(leaf: Leaf) -> bool:
    shape = leaf.shape
    sides = shape[:2] if len(shape) == 3 and shape[2] <= shape[0] else shape[-2:]
    return len(shape) in (2, 3) and min(sides) >= _SMALLEST_SIDE

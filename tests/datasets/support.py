import dataclasses

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecenv import Dataset

CAMERA = spaces.Box(0, 255, (32, 33, 3), np.uint8)
OBS = spaces.Dict(
    camera=CAMERA,
    depth=spaces.Box(0, np.inf, (20, 20), np.float32),
    achieved_goal=spaces.Box(0, np.inf, (2,), np.float32),
    desired_goal=spaces.Box(0, np.inf, (2,), np.float32),
    words=spaces.Text(12, charset="0123456789 "),
)
ACTION = spaces.Box(-1, 1, (2,), np.float32)


def picture(tag, time):
    """A fixed scene with a block that moves."""
    frame = np.broadcast_to((np.arange(33, dtype=np.uint8) * 4 + tag % 100)[:, None], CAMERA.shape).copy()
    frame[time % 24 : time % 24 + 8, 4:12] = 255
    return frame


def observation(tag, time):
    return {
        "camera": picture(tag, time),
        "depth": np.full((20, 20), tag + time / 64, np.float32),
        "achieved_goal": np.array([tag, time], np.float32),
        "desired_goal": np.array([tag, 0], np.float32),
        "words": f"{tag} {time}",
    }


class Tagged(gym.Env):
    """Each episode has a tag, from which all of it follows."""

    observation_space, action_space = OBS, ACTION

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag, self.time = int(self.np_random.integers(1 << 16)), 0
        return observation(self.tag, 0), {"tag": self.tag}

    def step(self, action):
        self.time += 1
        over, won = self.time == 3 + self.tag % 7, self.tag % 2 == 0
        info = {"time": self.time, "note": {"text": "x" * self.time}} | ({"is_success": won} if over else {})
        return observation(self.tag, self.time), float(self.time), over and won, over and not won, info


def demonstration(tag, length):
    steps = [observation(tag, time) for time in range(length + 1)]
    obs = {key: [step[key] for step in steps] for key in OBS}
    return obs, np.column_stack([np.full(length, tag), np.arange(length)]).astype(np.float32)


def demonstrations(path, lengths, **options):
    with Dataset.create(path, OBS, ACTION, **options) as data:
        for tag, length in enumerate(lengths):
            data.add_episode(*demonstration(tag, length), np.arange(length) + 1.0, final_info={"tag": tag})
    return Dataset(path, seed=0)


def require_true(batch):
    """Every row is what `Tagged` or `demonstration` gave."""
    for row, (tag, time) in enumerate(batch.obs["achieved_goal"].astype(int).tolist()):
        for side, expected in ((batch.obs, observation(tag, time)), (batch.next_obs, observation(tag, time + 1))):
            for key, value in expected.items():
                assert np.array_equal(side[key][row], value), (key, tag, time)


def require_same(batch, other, but=()):
    for field in dataclasses.fields(batch):
        if field.name not in but:
            np.testing.assert_equal(getattr(batch, field.name), getattr(other, field.name), err_msg=field.name)

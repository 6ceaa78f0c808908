"""What `scripts/test-lerobot` runs in lerobot's environment: `write ROOT`, or `read ROOT...`."""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def write(root):
    image = ["height", "width", "channels"]
    features = {
        "observation.state": {"dtype": "float32", "shape": (3,), "names": ["e", "t", "z"]},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
        "observation.images.top": {"dtype": "video", "shape": (64, 64, 3), "names": image},
        "observation.images.wrist": {"dtype": "image", "shape": (8, 8, 3), "names": image},
        "observation.grid": {"dtype": "int64", "shape": (2, 2), "names": None},
    }
    data = LeRobotDataset.create("vecenv/sample", 10, features, root=root)
    for e, length in enumerate([3, 5]):
        for t in range(length):
            values = np.float32([e, t, 0]), np.float32([e, -t]), np.float32([t]), np.array([(e, t) == (1, 4)])
            frames = np.full((64, 64, 3), 100 * e + 20 * t + 20, np.uint8), np.full((8, 8, 3), 10 * e + t, np.uint8)
            frame = dict(zip(features, (*values, *frames, np.array([[e, t], [1, 2]])), strict=True))
            data.add_frame(frame | {"task": ["push", "lift"][e]})
        data.save_episode()
    data.finalize()


def read(*roots):
    """Of the dataset that `recorded` makes in the tests."""
    steps = [(e, t) for e, length in enumerate([3, 1, 4]) for t in range(length)]
    for root in roots:
        data = LeRobotDataset("vecenv/written", root=root, delta_timestamps={"action": [0, 0.05]})
        np.testing.assert_equal((len(data), data.num_episodes), (8, 3))
        for item, (e, t) in zip(map(data.__getitem__, range(8)), steps, strict=True):
            shade = 60 * e + 12 * t + 20
            np.testing.assert_equal((item["task"], item["observation.said"]), (f"task {e % 2}", f"e{e}t{t}"))
            np.testing.assert_array_equal(item["observation.state"], [e, t])
            np.testing.assert_array_equal(item["action"][0], [e + 0.5, t + 0.5])
            np.testing.assert_array_equal(item["observation.depth"], t + np.arange(6).reshape(2, 3))
            np.testing.assert_allclose(item["observation.images.pixels.top"] * 255, shade, atol=3.01)
            np.testing.assert_allclose(item["observation.images.pixels.wrist"][0, 0] * 255, shade + np.arange(9), 1e-5)
        np.testing.assert_allclose(data.meta.stats["observation.state"]["mean"], np.mean(steps, axis=0))
        print(f"lerobot read {len(data)} frames of {root} as they were written")


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])

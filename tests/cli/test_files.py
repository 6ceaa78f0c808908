"""ENV and --policy may name a file."""

import json
import sys

import gymnasium
import pytest

import vecenv
from tests.support import slow
from vecenv.cli import main

ENV = """
import gymnasium as gym
from gymnasium import make as unrelated

class Line(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(9)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return 0, {}

    def step(self, action):
        self.at += 1
        return self.at, 1.0, self.at == self.length, False, {}
"""
FACTORY = ENV + "def make():\n    return Line(4)\n"
REGISTERED = ENV + "gym.register('Line-v0', Line, kwargs={'length': 5})\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    gymnasium.registry.pop("Line-v0", None)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("flags", ["--backend dummy", slow("--backend shmem --actors")])
@pytest.mark.parametrize(
    ("env", "source", "length"),
    [
        ("myenv.py", ENV, 3),
        ("./far/my-env.py", FACTORY, 4),
        ("far/myenv.py:Line", FACTORY, 3),
        ("far/myenv.py", REGISTERED, 5),
        ("far/random.py:Line-v0", REGISTERED, 5),
        ("far/my.env.py:make", FACTORY, 4),
    ],
    ids=["class", "factory", "named", "registered", "taken-name", "no-module-name"],
)
def test_collect_from_files(tmp_path, capfd, env, source, length, flags):
    write(tmp_path / env.partition(":")[0], source)
    write(tmp_path / "team/__init__.py", "OFFSET = 2")
    write(tmp_path / "team/agent.py", "from . import OFFSET\ndef decide(obs):\n    return obs + OFFSET")
    assert main(f"collect {env} --policy team/agent.py --episodes 2 --num-envs 1 --out b --json {flags}".split()) == 0
    rows = vecenv.ReplayBuffer.load("b").get(range(2 * length))
    assert json.loads(capfd.readouterr().out)["episode_lengths"] == [length] * 2 and (rows.action == rows.obs + 2).all()


@pytest.mark.slow
@pytest.mark.parametrize("env", ["far/myenv.py", "far/json.py:make"])
def test_check_a_file(tmp_path, capfd, env):
    write(tmp_path / env.partition(":")[0], FACTORY)
    assert main(["check", env, "--steps", "8", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["episodes"], result["resumable"], result["findings"]) == (2, True, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check gone.py", "there is no file"),
        ("collect two.py --steps 1", "two.py:Line or two.py:Other"),
        ("collect two.py:nothing --steps 1", "nothing"),
        ("collect two.py:Line --steps 1 --policy two.py", "has no function"),
    ],
)
def test_a_file_that_does_not_say_which_is_refused(tmp_path, capsys, line, message):
    write(tmp_path / "two.py", ENV + "class Other(Line): pass")
    assert main(line.split()) == 2 and message in capsys.readouterr().err

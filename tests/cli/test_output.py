"""What the commands print, and what they do when nobody reads it."""

import os
import subprocess
import sys

import pytest

import vecenv
from tests.datasets.support import ACTION, OBS
from vecenv.cli import main

SEVERED = """
import errno, gymnasium

class Severed(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, *, seed=None, options=None):
        if seed == 1:
            raise BrokenPipeError(errno.EPIPE, "the simulator has gone")
        return super().reset(seed=seed)
"""


def unread(folder, line):
    """The status and the stderr of a command whose reader has left before it begins."""
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        words = [sys.executable, "-m", "vecenv", *line.split()]
        done = subprocess.run(words, cwd=folder, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=100)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "show empty --json",
        "collect --help",
        pytest.param("collect CartPole-v1 --steps 9 --backend dummy", marks=pytest.mark.slow),
        pytest.param("evaluate CartPole-v1 --episodes 2 --backend dummy --json", marks=pytest.mark.slow),
        pytest.param("check CartPole-v1 --steps 9", marks=pytest.mark.slow),
        pytest.param("bench --workloads cartpole8 --only dummy", marks=pytest.mark.slow),
    ],
)
def test_a_command_ends_quietly_once_its_reader_has_left(tmp_path, monkeypatch, line):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    vecenv.ReplayBuffer(9, OBS, ACTION).save(tmp_path / "empty")
    status, err = unread(tmp_path, line)
    assert status == 141 and "Error" not in err, err


@pytest.mark.parametrize("line", ["collect --steps 9 --seed 1", "evaluate --episodes 2"])
@pytest.mark.slow
def test_an_envs_own_broken_pipe_is_still_shown(tmp_path, line):
    (tmp_path / "severed.py").write_text(SEVERED)
    status, err = unread(tmp_path, f"{line} severed.py:Severed --num-envs 1 --backend dummy")
    assert status == 1 and "the simulator has gone" in err


def test_help_keeps_its_paragraphs_apart(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["check", "--help"])
    _, *paragraphs = capsys.readouterr().out.split("\n\n")
    assert [one.split()[0] for one in paragraphs[:3]] == ["Find", "The", "On"]
    assert max(len(line) for one in paragraphs[:3] for line in one.splitlines()) < 80

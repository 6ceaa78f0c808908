import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, Process

MINE = """
import pathlib, sys
sys.path.append({root!r})
from tests.envs import Counter

def make(length=3):
    print("noise from the env")
    return Counter(0, length)

def act(obs):
    if obs[0, 1] == 20:
        pathlib.Path("under_way").touch()
    return obs[:, 2] + 5
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "mine.py").write_text(MINE.format(root=str(ROOT)))
    program = Path(sys.executable).with_name("vecenv")
    start = [program] if program.exists() else [sys.executable, "-m", "vecenv"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda line, *more: Process([*start, *line.split(), *more], cwd=tmp_path, **pipes)

"""The code and the command lines in the manual."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT
from vecenv.cli import build_parser

PAGES = {path: path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[path], re.DOTALL)


def page(path):
    marks = [pytest.mark.xdist_group("ray")] if path.name == "ray.md" else [pytest.mark.slow] * (path.parent != ROOT)
    return pytest.param(path, id=path.name, marks=marks)


def test_code_is_labelled_to_be_run_or_as_a_fragment_that_compiles():
    labels = {label for text in PAGES.values() for label in re.findall(r"```(.*)\n(?s:.*?)```", text)}
    assert labels <= {"python", "py", "sh", "bash", "text"}
    for path in PAGES:
        for fragment in blocks(path, "py"):
            compile(fragment, path.name, "exec")


# The page on ShardedReplay is run by that class's tests, on their cluster. The changelog's code is fragments.
@pytest.mark.parametrize(
    "path",
    [page(path) for path in PAGES if blocks(path, "python") and path.stem not in ("sharded-replay", "CHANGELOG")],
)
@pytest.mark.slow
def test_a_pages_code_runs(path, tmp_path, request):
    environment = os.environ | {"MINARI_DATASETS_PATH": str(tmp_path)}
    if path.name == "ray.md":
        address = request.getfixturevalue("cluster").address
        environment = os.environ | {"RAY_ADDRESS": address}
    (tmp_path / "page.py").write_text("\n".join(blocks(path, "python")), encoding="utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, check=True)


def test_every_command_line_is_one_that_the_command_takes():
    lines = [
        line
        for path in PAGES
        for block in blocks(path, "(?:sh|bash)")
        for line in block.replace("\\\n", "").splitlines()
    ]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("vecenv ")]
    used = {build_parser().parse_args(words).command for words in commands}
    assert used == {"bench", "check", "collect", "evaluate", "show"}

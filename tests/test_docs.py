"""The code and the command lines in the manual."""

import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

import vecenv
from tests.support import ROOT
from vecenv.cli import build_parser

PAGES = {path: path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
ON_RAY = ROOT / "docs/guides/machines.md"


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[path], re.DOTALL)


def page(path):
    return pytest.param(path, id=path.name, marks=[pytest.mark.xdist_group("ray")] * (path == ON_RAY))


def test_code_is_labelled_to_be_run_or_as_a_fragment_that_compiles():
    labels = {label for text in PAGES.values() for label in re.findall(r"```(.*)\n(?s:.*?)```", text)}
    assert labels <= {"python", "py", "sh", "bash", "text"}
    for path in PAGES:
        for fragment in blocks(path, "py"):
            compile(fragment, path.name, "exec")


@pytest.mark.parametrize("path", [page(path) for path in PAGES if blocks(path, "python")])
@pytest.mark.slow
def test_a_pages_code_runs(path, tmp_path, request):
    environment = os.environ | {"MINARI_DATASETS_PATH": str(tmp_path)}
    if path == ON_RAY:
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


@pytest.mark.slow
def test_the_api_page_is_that_of_the_docstrings_and_has_every_export():
    pytest.importorskip("griffe")
    page = PAGES[ROOT / "docs/api.md"]
    assert page == runpy.run_path(str(ROOT / "scripts/api_page.py"))["render"](), "run scripts/api_page.py"
    assert set(re.findall(r"^### vecenv\.(\w+)$", page, re.MULTILINE)) == set(vecenv.__all__)


def test_the_manual_stays_short():
    prose = [re.sub(r"```.*?```", "", text, flags=re.DOTALL) for path, text in PAGES.items() if path.parent != ROOT]
    assert sum(len(text.split()) for text in prose) < 18_000


def test_every_example_is_linked():
    linked = {name for text in PAGES.values() for name in re.findall(r"examples/(\w+\.py)\)", text)}
    assert linked == {path.name for path in ROOT.glob("examples/*.py")}

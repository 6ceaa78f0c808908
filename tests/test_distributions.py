"""The sdist, the wheel and a git URL, each installed outside the checkout, with the core's dependencies alone."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile

import pytest

import vecenv
from tests.support import ROOT
from tests.systems import WINDOWS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributions")]
# Ray's fixtures put the checkout on this path.
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(folder, *command):
    done = subprocess.run(list(map(str, command)), cwd=folder, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds `clone`, a repository of what git would track of the working tree, and the packages built from it."""
    pytest.importorskip("build.env")  # "build" alone would find the checkout's folder of that name
    home = tmp_path_factory.mktemp("distributions")
    run(home, "git", "init", "-q", "clone")
    git = ["git", "--git-dir", home / "clone/.git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(ROOT, *git, "--work-tree", ROOT, "add", "--all")
    run(ROOT, *git, "--work-tree", ROOT, "-c", "commit.gpgsign=false", "commit", "-qm", "The working tree")
    run(home / "clone", "git", "checkout", "-q", "--", ".")
    run(home, sys.executable, "-m", "build", "--outdir", home, "clone")  # the wheel is built from the sdist
    return home


@pytest.fixture(scope="module")
def programs(home):
    run(home, sys.executable, "-m", "venv", "--without-pip", "venv")
    return home / "venv" / ("Scripts" if WINDOWS else "bin")


def tracked(home, *folders):
    return set(run(home / "clone", "git", "ls-files", *folders).splitlines())


def test_the_wheel_holds_the_package_and_nothing_else(home):
    with zipfile.ZipFile(home / f"vecenv-{vecenv.__version__}-py3-none-any.whl") as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == tracked(home, "vecenv")
    assert "vecenv/py.typed" in tracked(home, "vecenv")


def test_the_sdist_holds_all_that_its_tests_and_docs_need(home):
    with tarfile.open(home / f"vecenv-{vecenv.__version__}.tar.gz") as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"tests/conftest.py", ".gitignore"} <= shipped
    assert {name for name in tracked(home) if not name.startswith(".")} <= shipped


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_an_install_runs_the_readme_and_says_its_version(source, home, programs, tmp_path):
    wanted = f"git+{(home / 'clone').as_uri()}" if source == "git" else next(home.glob(source))
    pip = [sys.executable, "-m", "pip", "--python", home / "venv"]
    run(tmp_path, *pip, "install", "--no-compile", wanted)
    try:
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
        (tmp_path / "readme.py").write_text("\n".join([*blocks, "print(vecenv.__file__)"]), encoding="utf-8")
        result, place = run(tmp_path, programs / "python", "readme.py").splitlines()
        assert result == "100% of the last episodes reach the goal" and place.startswith(str(home / "venv"))
        assert run(tmp_path, programs / "vecenv", "--version") == f"vecenv {vecenv.__version__}\n"
    finally:
        run(tmp_path, *pip, "uninstall", "--yes", "vecenv")

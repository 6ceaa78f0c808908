"""Workers beside the import hooks and thread pools of other libraries."""

import os

import pytest

from tests.envs import Counter
from tests.support import run_script

pytestmark = pytest.mark.slow


def test_an_editable_install_that_uses_a_path_hook_is_found(tmp_path):
    """As setuptools makes one: an entry of `sys.path` that is no path, and a hook that knows it by that very text."""
    for folder in ("site", "hidden", "near"):
        (tmp_path / folder).mkdir()
    (tmp_path / "hidden/project.py").write_text("from tests.envs import Counter\nclass Env(Counter): pass")
    (tmp_path / "near/nearby.py").write_text("")
    (tmp_path / "site/sitecustomize.py").write_text(f"""if True:
        import sys, importlib.machinery as m
        def hook(entry):
            if entry != "__editable__.project.finder.__path_hook__":
                raise ImportError
            return m.FileFinder({str(tmp_path / "hidden")!r}, (m.SourceFileLoader, [".py"]))
        sys.path_hooks.append(hook)
        sys.path.append("__editable__.project.finder.__path_hook__")
    """)
    source = """
        import os, vecenv, project
        sys.path.append("near")
        with vecenv.make(project.Env) as envs:
            print(envs.call("run", lambda env: (os.chdir("site"), __import__("nearby").__name__)[1]))
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
        assert run_script(tmp_path, source) == "('nearby',)\n"


@pytest.mark.posix
def test_a_forked_worker_can_use_numba_after_its_threads_have_started(tmp_path, monkeypatch):
    import numba  # noqa: F401

    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    source = """
        import numba, vecenv
        from tests.envs import Counter
        assert numba.get_num_threads() == 3
        with vecenv.make(Counter, context="fork") as envs:
            print(envs.call("run", lambda env: (numba.njit(lambda x: x + 1)(1), numba.get_num_threads())))
    """
    assert run_script(tmp_path, source) == "((2, 1),)\n"


def threads_of_jax(env):
    import jax.numpy as jnp

    (jnp.ones((300, 300)) @ jnp.ones((300, 300))).block_until_ready()
    names = []
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/comm") as file:
            names.append(file.read())
    return sum("XLAEigen" in name for name in names)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="only Linux tells the names of threads")
@pytest.mark.parametrize("threads", [1, 3])
def test_jax_obeys_worker_threads(build, threads):
    pytest.importorskip("jaxlib")
    assert build("subproc", [Counter], worker_threads=threads, context=None).call("run", threads_of_jax) == (threads,)

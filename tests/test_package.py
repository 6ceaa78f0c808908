"""The package as a whole: what it exports and imports, its examples, and the code in its docs."""

import os
import re
import subprocess
import sys

import pytest

import vecenv
from tests.support import ROOT, run_script


def test_exports():
    runners = "VectorEnv DummyVectorEnv SubprocVectorEnv ShmemVectorEnv RayVectorEnv make"
    data = "Actors Collector Decision Batch ReplayBuffer RolloutBuffer Prioritized RateLimiter Hindsight Normalizer"
    errors = "VecEnvError WorkerDied EnvTimeout SpaceMismatch EnvError NotEnoughData RateLimited"
    assert set(vecenv.__all__) == set(f"{runners} {data} {errors}".split())
    assert all(hasattr(vecenv, name) for name in vecenv.__all__)


def test_a_missing_extra_is_named(tmp_path):
    source = """
        import vecenv
        sys.modules["ray"] = None
        try:
            vecenv.make("CartPole-v1", backend="ray")
        except ImportError as error:
            print(error)
    """
    assert "vecenv[ray]" in run_script(tmp_path, source)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("examples/parallel_rollout.py", "episodes, mean return"),
        ("examples/collect_into_buffer.py", "20000 steps saved and loaded"),
        ("examples/benchmark_large_images.py", "ShmemVectorEnv"),
        ("scripts/soak.py --steps 6000 --kills 3 --interrupts 2 --stops 1", "wrong rows: 0; processes left: 0"),
        ("scripts/soak.py --actors --steps 900 --kills 3 --interrupts 3 --stops 0", "wrong rows: 0; processes left: 0"),
    ],
)
@pytest.mark.slow
def test_scripts(script, expected):
    assert expected in subprocess.check_output([sys.executable, *script.split()], cwd=ROOT, text=True)


def page(path):
    marks = [pytest.mark.xdist_group("ray")] if path.name == "ray.md" else [pytest.mark.slow] * (path.parent != ROOT)
    return pytest.param(path, id=path.name, marks=marks)


# The page on ShardedReplay is run by that class's tests, on their cluster.
PAGES = [
    path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))] if path.name != "sharded-replay.md"
]


@pytest.mark.parametrize("path", [page(path) for path in PAGES])
def test_pages(path, tmp_path, request):
    text = path.read_text(encoding="utf-8")
    environment = os.environ | {"MINARI_DATASETS_PATH": str(tmp_path)}
    if path.name == "ray.md":
        address = request.getfixturevalue("cluster").address
        environment = os.environ | {"RAY_ADDRESS": address}
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    if "import tianshou" in text or "from tianshou" in text:
        pytest.importorskip("tianshou")
    assert blocks or "```py" not in text
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, check=True)

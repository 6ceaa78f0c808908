"""The package as a whole: what it exports and imports, and its scripts."""

import subprocess
import sys

import pytest

import vecenv
from tests.support import ROOT, run_script


def test_exports():
    runners = "VectorEnv DummyVectorEnv SubprocVectorEnv ShmemVectorEnv RayVectorEnv make Batched"
    data = "Actors Collector Decision Batch ReplayBuffer RolloutBuffer Prioritized RateLimiter Hindsight Mix Normalizer"
    data += " Dataset Job Episode"
    data += " evaluate save_run load_run"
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

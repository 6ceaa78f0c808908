import numpy as np
import pytest

from tests.examples.test_examples import run, updates  # noqa: F401

pytestmark = pytest.mark.slow


def test_cloning_trains_on_the_successes_and_records_only_what_is_missing(run):  # noqa: F811
    found, _ = run("clone_from_dataset", "--episodes", 4, "--updates", 1, "--trials", 1)
    found, out = run("clone_from_dataset", "--episodes", 6, "--updates", 40, "--trials", 2)
    assert "of 6 demonstrations" in out and all(each.terminated for each in found["good"].records())
    assert updates(found["optimizer"]) == 40 and np.mean(found["losses"][-5:]) < 0.8 * found["losses"][0]
    assert len(found["report"]) == 2

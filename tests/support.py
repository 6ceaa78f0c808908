"""The oracle and the comparisons that the tests share."""

import contextlib
import copy
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

ROOT = Path(__file__).parent.parent
MODES = list(AutoresetMode)


def slow(*values):
    """A case of `parametrize` that the quick run leaves out."""
    import pytest  # not at the top: workers import this module

    return pytest.param(*values, marks=pytest.mark.slow)


def every_backend(test):
    """For the few tests of the contract that Ray must keep too. Each costs it seconds, so `backend` leaves it out."""
    import pytest

    on_ray = pytest.param("ray", marks=pytest.mark.xdist_group("ray"))
    return pytest.mark.parametrize("backend", ["dummy", slow("subproc"), "shmem", on_ray], indirect=True)(test)


def assert_same(ours, theirs, where="result"):
    """Equal in nesting, dtype, shape and bytes."""
    if isinstance(theirs, dict):
        assert set(ours) == set(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, (tuple, list)) or (isinstance(theirs, np.ndarray) and theirs.dtype == object):
        assert type(ours) is type(theirs) and len(ours) == len(theirs), where
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(a, b, f"{where}[{i}]")
    elif isinstance(theirs, (np.ndarray, np.generic)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        assert ours.tobytes() == theirs.tobytes(), f"{where}: {ours} != {theirs}"
    else:
        assert type(ours) is type(theirs) and ours == theirs, f"{where}: {ours!r} != {theirs!r}"


class Loop:
    """The hand-written loop that every backend must equal."""

    def __init__(self, factories, mode):
        self.envs, self.mode = [factory() for factory in factories], mode
        self.ended = [False] * len(self.envs)

    def batch(self, values):
        space = self.envs[0].observation_space
        return concatenate(space, values, create_empty_array(space, len(values)))

    def reset(self, seed):
        return self.batch([copy.deepcopy(env.reset(seed=seed + i)[0]) for i, env in enumerate(self.envs)])

    def step(self, actions):
        """Observations, rewards and flags as batches, and each env's final observation or None."""
        rows = []
        for i, action in enumerate(iterate(batch_space(self.envs[0].action_space, len(self.envs)), actions)):
            env, final = self.envs[i], None
            if self.ended[i]:
                obs, reward, terminated, truncated = env.reset()[0], 0.0, False, False
            else:
                obs, reward, terminated, truncated, _ = env.step(action)
            self.ended[i] = terminated or truncated
            if self.ended[i] and self.mode is AutoresetMode.SAME_STEP:
                final, obs, self.ended[i] = copy.deepcopy(obs), env.reset()[0], False
            rows.append((copy.deepcopy(obs), reward, terminated, truncated, final))
        obs, reward, terminated, truncated, final = zip(*rows, strict=True)
        return self.batch(obs), np.array(reward, float), np.array(terminated, bool), np.array(truncated, bool), final


def assert_equals_loop(envs, factories, steps):
    loop = Loop(factories, envs.autoreset_mode)
    envs.action_space.seed(0)
    results = [(envs.reset(seed=5)[0], loop.reset(5))]
    for _ in range(steps):
        actions = envs.action_space.sample()
        *ours, info = envs.step(actions)
        *theirs, final = loop.step(actions)
        results += [(ours, theirs), (tuple(info.get("final_obs", [None] * envs.num_envs)), final)]
    # Compared only now, so that a result which changed later fails too.
    assert_same(*map(list, zip(*results, strict=True)))
    return loop


def printed(error):
    return "".join(traceback.format_exception(error))


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_processes(children, mark):
    """Kill these children with their descendants, and the orphans that have the variable `mark` from us."""
    family = set(children)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if mark in process.environ():
                family.add(process)
    for process in list(family):
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    assert eventually(lambda: not any(alive(process.pid) for process in family))


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class Process(subprocess.Popen):
    """Leaving its `with` block by a failure kills it, where Popen would wait for it for ever."""

    def __exit__(self, kind, *details):
        if kind:
            self.kill()
        super().__exit__(kind, *details)


def start_script(tmp_path, source, **popen):
    """Run `source` as a user's script, with no main guard. It can import `tests.envs`."""
    path = tmp_path / "script.py"
    path.write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{textwrap.dedent(source)}")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return Process([sys.executable, "-u", str(path)], cwd=tmp_path, **pipes, **popen)


def run_script(tmp_path, source, timeout=100):
    with start_script(tmp_path, source) as process:
        out, err = process.communicate(timeout=timeout)
    assert process.returncode == 0, err
    return out

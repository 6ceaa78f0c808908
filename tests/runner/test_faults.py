"""Phases against faults: each failure names the env, the phase and the cause."""

import os
import signal
import threading
import time
from functools import partial

import pytest

import vecenv
from tests.envs import Counter, Faulty, Stubborn, counters, one_faulty
from tests.support import alive, eventually, printed, slow
from tests.systems import CRASHED, KILL, KILLED, WINDOWS

FAULTS = {
    "raise": (ZeroDivisionError, ["the simulator broke", "in strike"]),
    "stubborn": (Stubborn, ["stubborn 7: no way", "in strike"]),
    "sigkill": (vecenv.WorkerDied, [KILLED, *["memory"] * (not WINDOWS)]),
    "segfault": (vecenv.WorkerDied, [CRASHED, "in strike"]),
    "os_exit": (vecenv.WorkerDied, ["exit code 3"]),
    "sys_exit": (vecenv.WorkerDied, ["exit code 4"]),
    "fork_and_die": (vecenv.WorkerDied, ["exit code 5"]),
    "hang": (vecenv.EnvTimeout, ["env_timeout", "in strike"]),
    "hang_with_gil": (vecenv.EnvTimeout, ["env_timeout", "in strike"]),
}
PHASES = ["construct", "reset", "step", "autoreset", "call", "render"]
# The whole table runs on shmem, and a diagonal of it on the backends that differ only in transport. The quick
# run has the step's row, and half of the others that need no waiting.
TABLE = [
    (phase, fault, backend) if phase == "step" or (f < 7 and (p + f) % 2) else slow(phase, fault, backend)
    for p, phase in enumerate(PHASES)
    for f, fault in enumerate(FAULTS)
    for backend in ("shmem", "subproc", "dummy")
    if not (phase == "construct" and fault.startswith("hang"))
    if backend == "shmem" or (f < 2 if backend == "dummy" else (p + f) % 3 == 0)
]


def go_through_phases(envs):
    envs.reset(seed=0)
    envs.call("poke")
    envs.render()
    for _ in range(4):
        envs.step([0] * 4)


@pytest.mark.parametrize(("phase", "fault", "kind"), TABLE)
def test_fault_is_named(build, phase, fault, kind):
    expected, words = FAULTS[fault]
    options = {"env_timeout": 0.5} if fault.startswith("hang") else {}
    if (phase, kind) == ("step", "shmem") and fault in ("raise", "segfault", "hang_with_gil"):
        options["context"] = None
    envs = None
    with pytest.raises(expected) as caught:
        envs = build(kind, one_faulty(phase=phase, fault=fault), **options)
        go_through_phases(envs)
    assert type(caught.value) is expected
    assert (caught.value.env_ids, caught.value.phase) == ([3], phase)
    for word in [f"env 3, in {phase}", *words]:
        assert word in printed(caught.value)
    if envs is None:
        return
    if phase in ("call", "render") and not issubclass(expected, vecenv.VecEnvError):
        assert envs.step([0] * 4)[0][:, 2].tolist() == [1] * 4
    else:
        for later in (envs.reset, partial(envs.step, [0] * 4)):
            with pytest.raises(vecenv.VecEnvError, match=f"failed earlier.*env 3, in {phase}"):
                later()
    envs.close()


@pytest.mark.parametrize("fault", [slow(fault) if fault.startswith("hang") else fault for fault in FAULTS])
def test_fault_in_close(build, fault):
    envs = build("shmem", one_faulty(phase="close", fault=fault))
    pids = envs.call("pid")
    expected = FAULTS[fault][0]
    with (
        pytest.warns(RuntimeWarning) if issubclass(expected, vecenv.VecEnvError) else pytest.raises(expected) as caught
    ):
        envs.close(timeout=1.5)
    text = printed(caught.value) if hasattr(caught, "value") else str(caught[0].message)
    assert "env 3" in text and "in close" in text
    assert envs.closed and not any(map(alive, pids))


def test_death_while_idle(build, process_backend):
    envs = build(process_backend, counters([9] * 4))
    envs.reset()
    os.kill(pid := envs.call("pid")[2], KILL)
    assert eventually(lambda: not alive(pid))
    with pytest.raises(vecenv.WorkerDied, match=f"envs 2, 3, while idle.*{KILLED}"):
        envs.step([0] * 4)


@pytest.mark.posix
@pytest.mark.slow
def test_a_stopped_worker_times_out(build):
    envs = build("shmem", counters([9] * 2), env_timeout=0.3)
    os.kill(envs.call("pid")[1], signal.SIGSTOP)
    with pytest.raises(vecenv.EnvTimeout, match="env 1.*stopped"):
        envs.reset()


@pytest.mark.slow
def test_a_failure_does_not_wait_for_other_workers(build, process_backend):
    envs = build(process_backend, [partial(Faulty, 0, "step", "hang"), partial(Faulty, 1, "step", "raise")])
    envs.reset()
    with pytest.raises(ZeroDivisionError):
        envs.step([0, 0])


@pytest.mark.slow
def test_timeout_counts_neither_start_up_nor_other_envs(build, process_backend):
    def late(i):
        time.sleep(1.0 * (i == 0))
        return Counter(i, 9, delay=0.25)

    envs = build(process_backend, [partial(late, i) for i in range(5)], num_workers=1, env_timeout=0.8)
    envs.reset()
    assert envs.step([0] * 5)[1].tolist() == [1.0] * 5


def test_failed_calls_harm_nothing(build, process_backend):
    envs = build(process_backend, counters([9] * 3))
    envs.reset()
    envs.call_at([2], "run", lambda env: setattr(env, "lock", threading.Lock()))
    with pytest.raises(AttributeError, match="nowhere"):
        envs.get_attr("nowhere")
    with pytest.raises(vecenv.EnvError, match="env 2, in call: the value of 'lock'"):
        envs.get_attr("lock", [2])
    with pytest.raises(TypeError, match="lock cannot be pickled"):
        envs.set_attr("lock", threading.Lock())
    assert envs.step([0] * 3)[0][:, 2].tolist() == [1, 1, 1]


class Reformats(OSError):
    def __init__(self, port):
        super().__init__(111, f"port {port} refused")


@pytest.mark.parametrize(
    "make_error",
    [
        lambda: FileNotFoundError(2, "no such map", "level.map"),
        lambda: KeyError(threading.Lock),
        lambda: Reformats(80),
        lambda: UnicodeDecodeError("ascii", b"\xff", 0, 1, "bad"),
    ],
)
def test_exceptions_keep_type_and_text(build, make_error):
    def fail(env):
        raise make_error()

    with pytest.raises(type(make_error())) as caught:
        build("shmem", counters([9])).call("run", fail)
    assert str(caught.value) == str(make_error())


def test_env_error_stands_in(build):
    def fail(env):
        raise type("Locked", (Exception,), {"lock": threading.Lock()})("odd one")

    with pytest.raises(vecenv.EnvError, match="env 0, in call.*Locked: odd one"):
        build("shmem", counters([9])).call("run", fail)

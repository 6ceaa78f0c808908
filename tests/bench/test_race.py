"""The race's rules, on contenders whose figures say what happened to them. No time is judged."""

import contextlib
import functools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

from tests.support import alive, eventually, slow
from tests.systems import WINE, hang_with_gil
from vecenv.bench import contenders, race
from vecenv.bench.conditions import CONDITIONS, PLAIN, Condition
from vecenv.bench.hosts import Failed
from vecenv.bench.measure import Plan, interval
from vecenv.bench.task import Contender, Task
from vecenv.bench.workloads import WORKLOADS

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # so that no host has to import pytest

TASK = Task.of(WORKLOADS["cartpole8"].factory, 8)
sees_others_compute = pytest.mark.skipif(WINE, reason="Wine reports no other process's processor time")


def fake(name, role, turn, **options):
    """`turn(task)` gives its figures."""
    return Contender(name, role, lambda task: contextlib.nullcontext(lambda seconds: turn(task)), **options)


def rows_of(result):
    return {row["name"]: row for row in result["runners"]}


@contextlib.contextmanager
def faulty(fault, when, folder, task):
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(100)"])
    Path(folder, "pids").write_text(f"{os.getpid()} {child.pid}")
    # PyDLL keeps the GIL, so that no signal handler or thread could end this hang.
    strike = {"hang": hang_with_gil, "crash": lambda: os._exit(3), "raise": lambda: 1 / 0}[fault]
    if when == "construction":
        strike()
    yield lambda seconds: strike() if seconds else 1.0


@pytest.mark.parametrize(
    ("fault", "when", "why"),
    [
        slow("hang", "construction", "timed out in construction, after 2 s"),
        slow("hang", "step", "timed out in a step, after 2 s"),
        ("crash", "step", "crashed in a step, with exit code 3"),
        ("raise", "construction", "ZeroDivisionError: division by zero"),
    ],
)
def test_a_peer_that_fails_is_ended_and_reported_and_the_race_goes_on(tmp_path, fault, when, why):
    bad = Contender("bad", "peer", functools.partial(faulty, fault, when, tmp_path))
    field = [fake("ours", "ours", lambda task: 6.0), bad, fake("good", "peer", lambda task: 4.0)]
    result = race.race("", TASK, field, Plan(0.001, 2, timeout=2 if fault == "hang" else 60))
    assert list(rows_of(result)) == ["ours", "good"] and rows_of(result)["ours"]["x_best_peer"] == 1.5
    assert f"skipped bad: {why}" in race.render("", result)
    assert eventually(lambda: not any(alive(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_a_failure_of_ours_ends_the_race_with_its_traceback():
    with pytest.raises(Failed, match=r"(?s)^ours: ZeroDivisionError.*in <lambda>"):
        race.race("", TASK, [fake("ours", "ours", lambda task: 1 / 0)], Plan(0.001, 1))


def test_conditions_change_around_contenders_that_are_built_once():
    me = os.getpid()

    def turn(task):
        busy = sum("while True" in " ".join(one.cmdline()) for one in psutil.Process(me).children() if alive(one.pid))
        return {"steps_per_second": 1.0, "pid": os.getpid(), "busy": busy}

    plan = Plan(0.001, 1, conditions=(PLAIN, Condition(busy=2), PLAIN))
    rows = [result["runners"][0] for result in race.races("", TASK, [fake("ours", "ours", turn)], plan)]
    assert [row["busy"] for row in rows] == [0, 2, 0] and len({row["pid"] for row in rows}) == 1


@pytest.mark.slow
def test_torchs_threads_follow_the_condition():
    default = pytest.importorskip("torch").get_num_threads()

    def turn(task):
        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 0
        return {"steps_per_second": 1.0, "threads": threads, "policy": task.policy is not None}

    plan = Plan(0.001, 1, conditions=(Condition(policy=True, threads=3), CONDITIONS["policy"], PLAIN))
    rows = [result["runners"][0] for result in race.races("", TASK, [fake("ours", "ours", turn)], plan)]
    assert [(row["threads"], row["policy"]) for row in rows] == [(3, True), (default, True), (default, False)]


def test_only_peers_that_are_far_behind_stop_after_the_heats():
    speeds = {("ours", "ours"): 1.0, ("best", "peer"): 10.0, ("close", "peer"): 7.0, ("far", "peer"): 5.0}
    field = [fake(*who, lambda task, speed=speed: speed) for who, speed in speeds.items()]
    rows = rows_of(race.race("", TASK, field, Plan(0.001, 3, heats=True)))
    assert {name: len(row["turns"]) for name, row in rows.items()} == {"ours": 3, "best": 3, "close": 3, "far": 2}
    assert rows["close"]["spread"] == (0.7, 0.7) and rows["far"]["x_best_peer"] == 0.5


def test_copies_are_added_up():
    field = [fake(f"{splits}", "ours", lambda task: task.num_envs, copies=2, splits=splits) for splits in (False, True)]
    assert [row["steps_per_second"] for row in race.race("", TASK, field, Plan(0.001, 1))["runners"]] == [16, 8]


@sees_others_compute
def test_a_thread_that_spins_on_is_waited_for(tmp_path):
    spinning = tmp_path / "spinning"

    def spin():
        end = time.monotonic() + 0.1
        while time.monotonic() < end:
            pass
        spinning.unlink()

    def leave_a_thread(seconds):
        if seconds == 0.001:  # the timed turn, not its lead-in
            spinning.touch()
            threading.Thread(target=spin).start()
        return 1.0

    field = [
        Contender("spinner", "ours", lambda task: contextlib.nullcontext(leave_a_thread)),
        fake("next", "peer", lambda task: 2.0 if spinning.exists() else 1.0),
    ]
    assert rows_of(race.race("", TASK, field, Plan(0.001, 4)))["next"]["turns"] == [1.0] * 4


@sees_others_compute
def test_a_worker_that_never_rests_is_named():
    @contextlib.contextmanager
    def start(task):
        subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
        yield lambda seconds: 1.0

    assert "hog went on computing" in race.render(
        "", race.race("", TASK, [Contender("hog", "peer", start)], Plan(0, 1))
    )


@pytest.mark.parametrize(
    ("word", "names"),
    [
        ("vecenv shmem", ["vecenv shmem"]),
        ("SyncVectorEnv", ["Gymnasium SyncVectorEnv"]),
        ("SB3", ["SB3 DummyVecEnv", "SB3 SubprocVecEnv"]),
        ("peers", [one.name for one in contenders.PEERS if "copy=False" not in one.name]),
    ],
)
def test_only(word, names):
    assert [one.name for one in race.chosen(contenders.RACES["step"], [word])] == names


def test_the_interval_ignores_noise_that_both_share_and_narrows_with_more_rounds():
    assert interval([2, 20, 6], [1, 10, 3]) == (2, 2)
    (low, high), (lower, higher) = (interval([1, 2, 3, 4, 5] * times, [1] * 5 * times) for times in (20, 1))
    assert lower < low <= 3 <= high < higher

"""The race's rules, on contenders whose figures say what happened to them. No time is judged."""

import contextlib
import dataclasses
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
from tests.systems import WINDOWS, WINE, hang_with_gil
from vecenv.cli.bench import race, report
from vecenv.cli.bench.envs import CARTPOLE
from vecenv.cli.bench.hosts import Failed
from vecenv.cli.bench.task import Condition, Contender, Plan, Race, Task
from vecenv.cli.bench.workloads import STEPPING

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # so that no host has to import pytest

PLAIN = Condition()
sees_others_compute = pytest.mark.skipif(WINE, reason="Wine reports no other process's processor time")


def speed(value, **others):
    return {"steps_per_second": value, **others}


def fake(name, role, turn, **options):
    """`turn(task)` gives its figures."""
    return Contender(name, role, lambda task: contextlib.nullcontext(lambda seconds: turn(task)), **options)


def results(field, plan):
    return list(race.run("", Race(Task(CARTPOLE, 8), field), plan))


def result_of(field, plan):
    (result,) = results(field, plan)
    return result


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
    yield lambda seconds: strike()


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
    field = [fake("ours", "ours", lambda task: speed(6.0)), bad, fake("good", "peer", lambda task: speed(4.0))]
    result = result_of(field, Plan(0.001, 2, timeout=2 if fault == "hang" else 60))
    assert list(rows_of(result)) == ["ours", "good"] and rows_of(result)["ours"]["x_best_peer"] == 1.5
    assert f"skipped bad: {why}" in report.text("", result)
    assert eventually(lambda: not any(alive(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_a_failure_of_ours_ends_the_race_with_its_traceback():
    with pytest.raises(Failed, match=r"(?s)^ours: ZeroDivisionError.*in <lambda>"):
        result_of([fake("ours", "ours", lambda task: 1 / 0)], Plan(0.001, 1))


@sees_others_compute
def test_conditions_change_around_contenders_that_are_built_once():
    def computes(process):
        before, deadline = process.cpu_times().user, time.monotonic() + 10
        while process.cpu_times().user < before + 0.05 and time.monotonic() < deadline:
            time.sleep(0.01)
        return time.monotonic() < deadline

    def turn(task):
        hosts = [one for one in psutil.Process(server or os.getppid()).children() if one.pid != os.getpid()]
        return speed(1.0, pid=os.getpid(), busy=sum(map(computes, hosts)))

    server = os.getpid() if WINDOWS else None  # elsewhere hosts are the children of a fork server
    plan = Plan(0.001, 1, conditions=(PLAIN, Condition(busy=2), PLAIN))
    rows = [result["runners"][0] for result in results([fake("ours", "ours", turn)], plan)]
    assert [row["busy"] for row in rows] == [0, 2, 0] and len({row["pid"] for row in rows}) == 1


@pytest.mark.slow
def test_torchs_threads_follow_the_condition():
    default = pytest.importorskip("torch").get_num_threads()

    def turn(task):
        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 0
        return {"steps_per_second": 1.0, "threads": threads, "policy": task.policy is not None}

    plan = Plan(0.001, 1, conditions=(Condition(policy=True, threads=3), Condition(policy=True), PLAIN))
    rows = [result["runners"][0] for result in results([fake("ours", "ours", turn)], plan)]
    assert [(row["threads"], row["policy"]) for row in rows] == [(3, True), (default, True), (default, False)]


def test_only_peers_that_are_far_behind_stop_after_the_heats():
    speeds = {("ours", "ours"): 1.0, ("best", "peer"): 10.0, ("close", "peer"): 7.0, ("far", "peer"): 5.0}
    field = [fake(*who, lambda task, value=value: speed(value)) for who, value in speeds.items()]
    rows = rows_of(result_of(field, Plan(0.001, 3, heats=True)))
    assert {name: len(row["turns"]) for name, row in rows.items()} == {"ours": 3, "best": 3, "close": 3, "far": 2}
    assert rows["close"]["spread"] == (0.7, 0.7) and rows["far"]["x_best_peer"] == 0.5


def test_copies_are_added_up():
    whole = fake("whole", "ours", lambda task: speed(task.num_envs), copies=2)
    field = [whole, dataclasses.replace(whole, name="split", splits=True)]
    assert [row["steps_per_second"] for row in result_of(field, Plan(0.001, 1))["runners"]] == [16, 8]


@sees_others_compute
@pytest.mark.slow
def test_a_thread_that_spins_on_is_waited_for(tmp_path):
    spinning = tmp_path / "spinning"

    def spin():
        end = time.monotonic() + 0.1
        while time.monotonic() < end:
            pass
        spinning.unlink()

    def leave_a_thread(seconds):
        spinning.touch()
        threading.Thread(target=spin).start()
        return speed(1.0)

    field = [
        Contender("spinner", "ours", lambda task: contextlib.nullcontext(leave_a_thread)),
        fake("next", "peer", lambda task: speed(2.0 if spinning.exists() else 1.0)),
    ]
    assert rows_of(result_of(field, Plan(0.001, 4)))["next"]["turns"] == [1.0] * 4


@sees_others_compute
def test_a_worker_that_never_rests_is_named():
    @contextlib.contextmanager
    def start(task):
        subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
        yield lambda seconds: speed(1.0)

    assert "hog went on computing" in report.text("", result_of([Contender("hog", "peer", start)], Plan(0, 1)))


@pytest.mark.parametrize(
    ("word", "names"),
    [
        ("vecenv shmem", ["vecenv shmem"]),
        ("SyncVectorEnv", ["Gymnasium SyncVectorEnv"]),
        ("SB3", ["SB3 DummyVecEnv", "SB3 SubprocVecEnv"]),
        ("caller_steps=True", ["vecenv shmem caller_steps=True"]),
        ("peers", ["Gymnasium SyncVectorEnv", "Gymnasium AsyncVectorEnv", "SB3 DummyVecEnv", "SB3 SubprocVecEnv"]),
    ],
)
def test_only(word, names):
    assert [one.name for one in race.chosen(STEPPING[:10], [word])] == names


def test_a_turn_follows_a_warm_up_and_its_lead_in_and_may_be_sat_out():
    @contextlib.contextmanager
    def start(task):
        lengths = []

        def turn(seconds):
            lengths.append(seconds)
            return {} if len(lengths) == 6 else speed(sum(lengths))

        yield turn

    (row,) = result_of([Contender("ours", "ours", start)], Plan(10, 3, warm_up=100, lead_in=1))["runners"]
    assert row["turns"] == [112, 134] and row["steps_per_second"] == 123


def test_a_tuned_peer_is_never_the_best_peer_but_the_summary_names_it_if_it_is_faster():
    speeds = {("ours", "ours"): 12.0, ("default", "peer"): 4.0, ("tweaked", "tuned"): 6.0, ("limit", "reference"): 24.0}
    result = result_of([fake(*who, lambda task, n=n: speed(n)) for who, n in speeds.items()], Plan(0.001, 2))
    assert result["best_peer"] == "default" and rows_of(result)["ours"]["of_limit"] == 0.5
    line = "race: ours is 3.00 (3.00-3.00) times default and 2.00 (2.00-2.00) times tweaked"
    assert report.summary({"": {"race": result}}) == line


def test_the_interval_ignores_noise_that_both_share_and_narrows_with_more_rounds():
    def interval(ours, theirs):
        return race.spread({"turns": ours}, {"turns": theirs})

    assert interval([2, 20, 6], [1, 10, 3]) == (2, 2)
    (low, high), (lower, higher) = (interval([1, 2, 3, 4, 5] * times, [1] * 5 * times) for times in (20, 1))
    assert lower < low <= 3 <= high < higher

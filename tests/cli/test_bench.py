import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import alive, eventually
from tests.systems import KILL

QUICK = "--seconds 0.01 --rounds 1"


@pytest.mark.slow
def test_bench_workloads(command):
    pytest.importorskip("stable_baselines3")
    out, err = command(f"bench {QUICK} --json --workloads cartpole8 stragglers").communicate()
    assert out, err
    result = json.loads(out)["workloads"]["cartpole8"]
    rows = {row["name"]: row for row in result["runners"]}
    assert {"vecenv shmem", "Gymnasium AsyncVectorEnv", "SB3 SubprocVecEnv", "bare loop", "limit"} <= set(rows)
    assert set(result["skipped"].values()) <= {"not installed"}
    best = max(row["steps_per_second"] for row in rows.values() if row["role"] == "peer")
    assert rows["vecenv shmem"]["x_best_peer"] == pytest.approx(rows["vecenv shmem"]["steps_per_second"] / best)


@pytest.mark.slow
def test_bench_ends_with_a_line_that_works(command, tmp_path):
    out, err = command(f"bench mine:make {QUICK} --num-envs 2 --policy-ms 1 --kwargs", '{"length": 7}').communicate()
    assert "memory, MB" in out and "99%" in out and "mine:make: starting" in err, err
    code = f"import vecenv; {out.splitlines()[-1]}".replace("vecenv.make", "envs = vecenv.make")
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; print(envs.get_attr('length'))"], cwd=tmp_path)
    assert b"(7, 7)" in printed


@pytest.mark.slow
def test_bench_gives_every_peer_the_policy(command):
    pytest.importorskip("stable_baselines3")
    only = ["--only", "shmem", "SyncVectorEnv", "DummyVecEnv", "DummyVectorEnv", "ParallelEnv"]
    line = f"bench {QUICK} --json --workloads camera8 collect-cartpole64 --conditions policy policy1-busy"
    out, err = command(line, *only).communicate()
    assert out, err
    conditions = json.loads(out)["conditions"]
    assert list(conditions) == ["torch policy", "torch policy, 1 thread, 1 busy process"]
    for results in conditions.values():
        assert {"vecenv shmem", "SB3 DummyVecEnv"} < {row["name"] for row in results["camera8"]["runners"]}
        assert {why for one in results.values() for why in one["skipped"].values()} <= {"not installed"}


def test_bench_prints_tables_for_the_docs(command):
    line = "bench --seconds 0.005 --rounds 3 --markdown --workloads cartpole8 --conditions plain busy"
    out, err = command(f"{line} --only dummy SyncVectorEnv").communicate()
    ratio = r"\d+\.\d\d \(\d+\.\d\d-\d+\.\d\d\)"
    assert len(re.findall(rf"^\| vecenv dummy \| \*\*[\d,]+\*\*, {ratio} \|$", out, re.MULTILINE)) == 2, err
    assert re.search(rf"\|---\|--:\|\n\| no policy \| {ratio} \|\n\| no policy, 1 busy process \| {ratio} \|\n$", out)


@pytest.mark.parametrize("number", [signal.SIGINT, KILL])
@pytest.mark.posix
@pytest.mark.slow
def test_nothing_outlives_a_benchmark_that_is_stopped(command, number):
    def command_line(one):
        try:
            return " ".join(one.cmdline())
        except psutil.Error:  # it has just ended
            return ""

    def family():
        return psutil.Process(process.pid).children(recursive=True)

    with command("bench --workloads cartpole8 --only shmem AsyncVectorEnv --busy 1 --seconds 100") as process:
        assert eventually(lambda: any("while True" in command_line(one) for one in family()), 60)
        started = family()
        process.send_signal(number)
        _, err = process.communicate(timeout=30)
    assert len(started) > 12 and eventually(lambda: not any(alive(one.pid) for one in started))
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert number == KILL or "Traceback" not in err  # a peer's workers may complain of a killed parent


def test_a_runner_of_ours_that_times_out_gets_one_line(command):
    with command("bench --workloads cartpole8 --only shmem --timeout 0.001") as process:
        _, err = process.communicate()
    assert process.returncode == 1 and "Traceback" not in err
    assert (
        err.splitlines()[-1] == "vecenv bench: error: vecenv shmem: timed out in construction, after 0.01 s (--timeout)"
    )

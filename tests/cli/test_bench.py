import json
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import alive, eventually
from tests.systems import KILL

QUICK = "--seconds 0.01 --rounds 1"


@pytest.mark.slow
@pytest.mark.parametrize("env", ["mine:make", "elsewhere/theirs.py"])
def test_bench_ends_with_a_line_that_works(command, tmp_path, env):
    (tmp_path / "elsewhere").mkdir()
    shutil.copy(tmp_path / "mine.py", tmp_path / "elsewhere" / "theirs.py")
    out, err = command(f"bench {env} {QUICK} --num-envs 2 --only num_workers=1 --kwargs", '{"length": 7}').communicate()
    assert "memory, MB" in out and "99%" in out and f"{env}: starting" in err, err
    code = f"import vecenv; {out.splitlines()[-1]}".replace("vecenv.make", "envs = vecenv.make")
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; print(envs.get_attr('length'))"], cwd=tmp_path)
    assert b"(7, 7)" in printed


@pytest.mark.slow
def test_json_is_all_that_an_env_which_prints_leaves_on_stdout(command):
    out, err = command(f"bench mine:make {QUICK} --num-envs 2 --json --only dummy SyncVectorEnv").communicate()
    result = json.loads(out)
    assert "noise from the env" in err and result["setup"]["rounds"] == 1
    assert result["fastest"] == {"backend": "dummy"} and result["best_peer"] == "Gymnasium SyncVectorEnv"


@pytest.mark.slow
def test_bench_prints_tables_for_the_docs(command):
    line = "bench --seconds 0.005 --rounds 3 --markdown --workloads cartpole8 --conditions plain busy"
    out, err = command(f"{line} --only dummy SyncVectorEnv").communicate()
    ratio = r"\d+\.\d\d \(\d+\.\d\d-\d+\.\d\d\)"
    assert len(re.findall(rf"^\| vecenv dummy: steps/s \| \*\*[\d,]+\*\*, {ratio} \|$", out, re.MULTILINE)) == 2, err
    assert re.search(rf"\|---\|--:\|\n\| no policy \| {ratio} \|\n\| no policy, 1 busy process \| {ratio} \|\n$", out)


@pytest.mark.parametrize("number", [signal.SIGINT, KILL])
@pytest.mark.posix
@pytest.mark.slow
def test_nothing_outlives_a_benchmark_that_is_stopped(command, number):
    with command("bench --workloads cartpole8 --only shmem AsyncVectorEnv --busy 1 --seconds 100") as process:
        seen = ""
        while "1 busy process" not in seen:  # a progress bar, which ends no line
            more = process.stderr.read(1)
            assert more, seen
            seen += more
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        _, err = process.communicate(timeout=30)
    assert len(started) > 12 and eventually(lambda: not any(alive(one.pid) for one in started))
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert number == KILL or "Traceback" not in err  # a peer's workers may complain of a killed parent


@pytest.mark.slow
def test_a_runner_of_ours_that_times_out_gets_one_line(command):
    with command("bench --workloads cartpole8 --only shmem --timeout 0.001") as process:
        _, err = process.communicate()
    assert process.returncode == 1 and "Traceback" not in err
    assert (
        err.splitlines()[-1] == "vecenv bench: error: vecenv shmem: timed out in construction, after 0.01 s (--timeout)"
    )

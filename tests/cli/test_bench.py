import json
import subprocess
import sys

import pytest

QUICK = "--seconds 0.01 --rounds 1"


@pytest.mark.slow
def test_bench_workloads(command):
    out, err = command(f"bench {QUICK} --json --workloads cartpole8 stragglers").communicate()
    assert out, err
    result = json.loads(out)["workloads"]["cartpole8"]
    rows = {row["name"]: row for row in result["runners"]}
    assert {"vecenv shmem", "Gymnasium AsyncVectorEnv", "SB3 SubprocVecEnv", "bare loop", "limit"} <= set(rows)
    assert set(result["skipped"].values()) <= {"not installed"}
    best = max(row["steps_per_second"] for row in rows.values() if row["role"] == "peer")
    assert rows["vecenv shmem"]["x_best_peer"] == pytest.approx(rows["vecenv shmem"]["steps_per_second"] / best)


def test_bench_ends_with_a_line_that_works(command, tmp_path):
    out, err = command(f"bench mine:make {QUICK} --num-envs 2 --policy-ms 1 --kwargs", '{"length": 7}').communicate()
    assert "memory, MB" in out and "99%" in out, err
    code = f"import vecenv; {out.splitlines()[-1]}".replace("vecenv.make", "envs = vecenv.make")
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; print(envs.get_attr('length'))"], cwd=tmp_path)
    assert b"(7, 7)" in printed

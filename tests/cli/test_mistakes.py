"""A mistake on the command line gets one line that names it, and never a traceback."""

import pytest

from vecenv.cli import main


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("collect CartPol-v1 --steps 1", "CartPol"),
        ("collect nowhere:make --steps 1", "nowhere"),
        ("collect json:nothing --steps 1", "nothing"),
        ("collect CartPole-v1 --steps 1 --policy act", "--policy"),
        ("collect CartPole-v1 --steps 1 --kwargs [1]", "--kwargs"),
        ('collect CartPole-v1 --steps 1 --kwargs {{"g":3.7}}', "--kwargs"),
        ("collect CartPole-v1 --steps 1 --kwargs {1:2}", "--kwargs"),
        ('collect CartPole-v1 --steps 1 --kwargs {"mass":1}', "mass"),
        ("collect CartPole-v1 --steps 1 --out /no/such/folder/b", "--out"),
        ('collect FrozenLake-v1 --steps 1 --backend dummy --kwargs {"map_name":"9x9"}', "9x9"),
        ("bench CartPol-v1", "CartPol"),
        ("bench CartPole-v1 --replay", "--replay"),
        ("bench --kwargs {}", "--kwargs"),
        ("bench --replay --policy-ms 1", "--policy-ms"),
        ("bench --sb3 --policy", "--policy"),
        ("bench CartPole-v1 --conditions", "--conditions"),
        ("bench --conditions busy --busy 2", "--busy"),
        ("bench --policy --policy-ms 1", "--policy-ms"),
        ("bench --threads 1", "--threads"),
        ("bench --only shmme", "'vecenv shmem'"),
        ("bench CartPole-v1 --only peers --seconds 0.001", "Add 'vecenv'"),
    ],
)
def test_a_mistake_gets_one_line(capsys, line, named):
    assert main(line.split()) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert named in message


NUMERIC = {
    "collect CartPole-v1": ["--steps", "--episodes"],
    "collect CartPole-v1 --steps 1": ["--num-envs", "--capacity"],
    "check CartPole-v1": ["--num-envs", "--steps", "--timeout"],
    "bench CartPole-v1": ["--num-envs", "--policy-ms", "--seconds", "--rounds"],
    "bench --policy": ["--threads", "--busy", "--warm-up", "--timeout"],
}


@pytest.mark.parametrize(("line", "flag"), [(line, flag) for line, flags in NUMERIC.items() for flag in flags])
def test_a_huge_number_is_refused_by_name(capsys, line, flag):
    for number in (str(2**63), "9" * 400, "9" * 5000, "1e300", "inf", "nan"):
        with pytest.raises(SystemExit, match="2"):
            main([*line.split(), flag, number])
        assert f"argument {flag}: must be" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("flags", [f"--steps {10**15}", f"--steps 1 --capacity {10**15}"])
def test_the_largest_buffer_is_refused_in_one_line(capsys, tmp_path, flags):
    assert main(f"collect CartPole-v1 --backend dummy --out {tmp_path / 'b'} {flags}".split()) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert "--capacity" in message


@pytest.mark.parametrize(
    "line",
    [
        f"collect CartPole-v1 --steps 9 --seed {'9' * 400} --out b.vecenv",
        f"check CartPole-v1 --steps 9 --timeout {10**6}",
    ],
    ids=["seed", "timeout"],
)
@pytest.mark.slow
def test_the_largest_values_work(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 0

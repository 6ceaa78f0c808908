import json
from pathlib import Path

import pytest

from tests.evaluation.envs import length_of
from vecenv import Job
from vecenv.cli import main
from vecenv.cli.evaluate import read_jobs
from vecenv.cli.targets import UsageError

ENVS = "tests.evaluation.envs"
LINES = ["3", '{"seed": 4.0, "options": {"task": "café\u2028"}, "env": "Other-v0"}']


@pytest.fixture
def evaluate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(flags, status=0):
        assert main(f"evaluate {ENVS}:Errand --backend dummy --policy {ENVS}:act {flags}".split()) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in flags else out

    return run


@pytest.mark.parametrize(("flags", "seeds"), [("--seeds 9 2-4", [9, 2, 3, 4]), ("--episodes 2 --seed 5", [5, 6])])
def test_it_plays_the_seeds(evaluate, flags, seeds):
    episodes = evaluate(f"{flags} --json")["episodes"]
    assert [(one["seed"], one["total_reward"]) for one in episodes] == [(seed, length_of(seed)) for seed in seeds]


@pytest.mark.parametrize("flags", ["", "--actors", pytest.param("--backend shmem", marks=pytest.mark.slow)])
def test_it_plays_a_file_of_jobs_in_chunks(evaluate, tmp_path, flags):
    jobs = [
        {"seed": seed, "options": {"task": 3}, "env": env} for env in (None, f"{ENVS}:well_paid") for seed in (0, 1)
    ]
    (tmp_path / "jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    found = evaluate(f"--jobs jobs.jsonl --by env --chunk 2 --policy {ENVS}:act_in_chunks --json {flags}")
    assert [one["total_reward"] for one in found["episodes"]] == [2, 4, 20, 40] and found["success_rate"] == 0.5
    assert [(one["value"], one["mean_return"]) for one in found["groups"]] == [(None, 3), (f"{ENVS}:well_paid", 30)]


def test_an_env_that_can_render_is_told_to(evaluate, tmp_path):
    av = pytest.importorskip("av")
    assert "2 videos in" in (out := evaluate("--episodes 4 --video videos --video-episodes failed")) and "50.0%" in out
    with av.open(str(tmp_path / "videos" / "episode-000003.mp4")) as file:
        assert file.streams.video[0].width == 48
    assert "'left', 'right'" in evaluate("--video videos --video-keys wrist", 2)


def test_what_finished_before_an_interrupt_is_printed(evaluate, tmp_path):
    source = "def act(obs):\n    if obs['step'][0] == 3:\n        raise KeyboardInterrupt\n    return [1]"
    (tmp_path / "impatient.py").write_text(source)
    found = evaluate("--num-envs 1 --policy impatient.py --json", 130)
    assert (found["complete"], found["count"]) == (False, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "jobs").write_bytes(newline.join(LINES).encode(encoding))
    assert read_jobs(path, str.lower) == [Job(3), Job(4, {"task": "café\u2028"}, "other-v0")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"options": {"task": "café"}}', "not UTF-8"),
        ("{'seed': 1}", "one job in JSON"),
        ('{"seed": 1, "task": 2}', "got 'task'.*goes in \"options\""),
        ('{"seed": 1, "seed": 2}', "twice"),
        ('{"seed": "1"}', "integer"),
        ('{"seed": 1.5}', "integer"),
        ('{"seed": true}', "integer"),
        ('{"options": [1]}', "an object"),
        ('{"env": 1}', "Gymnasium id"),
        ("[1, 2]", "one seed or job"),
    ],
)
def test_a_mistake_in_a_file_is_named_by_its_line(tmp_path, line, message):
    (path := tmp_path / "jobs").write_bytes(f"1\r\n\r\n{line}\r\n".encode("cp1252"))
    with pytest.raises(UsageError, match=f"line 3: .*{message}"):
        read_jobs(path, str)


def test_flags_that_cannot_work_are_refused_before_any_episode(evaluate):
    assert "--by 'task' is no option" in evaluate("--by task", 2)
    Path("jobs.jsonl").write_text('{"env": "batched:CartPole-v1"}')
    assert "line 1: ENV 'batched:CartPole-v1' is a native batch" in evaluate("--jobs jobs.jsonl", 2)
    assert "could not be read" in evaluate("--jobs nowhere.jsonl", 2)
    assert "--seed would have no effect" in evaluate("--seeds 1 --seed 2", 2)

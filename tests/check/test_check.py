"""`vecenv check`, on envs with one known flaw each."""

import json
import re

import pytest

from tests.support import slow
from tests.systems import CRASHED
from vecenv.cli import main

FAULTS = "tests.check.faults"


@pytest.fixture
def check(capfd):
    def check(env, *flags, **kwargs):
        status = main(["check", env, "--json", "--steps", "40", "--kwargs", json.dumps(kwargs), *flags])
        return status, json.loads(capfd.readouterr().out)

    return check


@pytest.mark.slow
def test_a_sound_env_has_no_findings(check):
    expected = {"env": f"{FAULTS}:Flawed", "ok": True, "complete": True, "steps": 40, "episodes": 5, "findings": []}
    assert check(f"{FAULTS}:Flawed") == (0, expected | {"resumable": True, "notes": []})


@pytest.mark.parametrize(
    ("flaw", "checks", "message"),
    [
        ("nan", ["nan"], r"at step 30, the observation at 'arm/left' holds NaN at index \[2\]"),
        slow(
            "bounds", ["observation"], r"'arm/left' holds 7.0 at index \[2\], outside its space's bounds, -1.0 to 1.0"
        ),
        slow("shape", ["observation"], r"at 'arm/left': expected shape \(3,\), found shape \(2,\)"),
        slow("discrete", ["observation"], r"at 'größe' is 3, outside its space Discrete\(3\)"),
        slow("vector_reward", ["reward"], "the reward is array"),
        slow("lock", ["info"], r"info\['guard'\] cannot be pickled"),
        slow("pid", ["seed"], "two envs given the same seed and actions differ at step 30$"),
        slow("leftover", ["seed"], "seeded again differs"),
        slow("numpy", ["global-randomness"], r"step\(\) uses the global random state of numpy.random"),
        slow("random", ["global-randomness"], "of the random module"),
        slow("shared", ["shared-state"], "affect each other"),
        slow("old_api", ["exception"], r"must return \(observation, reward, terminated, truncated, info\)"),
        ("raise", ["exception"], r"(?s)ZeroDivisionError while stepping the env, after 29 steps.*envs.py.*in strike"),
        slow("sys_exit", ["crash"], "while stepping.*exit code 4"),
        ("nan_then_crash", ["nan", "crash"], "at step 6, the reward is NaN"),
    ],
)
@pytest.mark.slow
def test_faults(flaw, checks, message, check):
    status, result = check(f"{FAULTS}:Flawed", flaw=flaw)
    assert status == 1 and not result["ok"]
    assert [(finding["check"], finding["severity"]) for finding in result["findings"]] == [(c, "fault") for c in checks]
    assert re.search(message, result["findings"][0]["problem"]) and result["findings"][0]["advice"]


@pytest.mark.parametrize(
    ("factory", "name", "message"),
    [
        ("holds_a_lock", "factory", "cannot reach a worker.*lock"),
        ("does_not_unpickle", "factory", "cannot reach a worker.*not a number"),
        ("singleton", "factory", "the same env object"),
        ("holds_its_env", "factory", "the same env object"),
        ("OneConnection", "exception", "ConnectionError while closing"),
        ("Unseeded", "gymnasium", r"super\(\).reset\(seed=seed\)"),
    ],
)
@pytest.mark.slow
def test_faults_of_factories_and_by_gymnasiums_checker(factory, name, message, check):
    status, result = check(f"{FAULTS}:{factory}")
    problems = {finding["check"]: finding["problem"] for finding in result["findings"]}
    assert status == 1 and re.search(message, problems[name])


@pytest.mark.parametrize(
    ("phase", "doing"), [("construct", "making"), ("reset", "resetting"), ("step", "stepping"), ("close", "closing")]
)
@pytest.mark.slow
def test_a_hang_is_reported_with_the_envs_own_frames(phase, doing, check):
    status, result = check(f"{FAULTS}:Flawed", "--timeout", "1.5", flaw="hang_with_gil", phase=phase)
    (finding,) = result["findings"]
    assert (status, result["complete"], finding["check"]) == (1, False, "hang")
    assert f"while {doing}" in finding["problem"] and "in strike" in finding["problem"]
    assert "audit.py" not in finding["problem"]


def test_a_module_that_crashes_on_import(check, tmp_path, monkeypatch):
    (tmp_path / "explosive.py").write_text("from tests.systems import crash\ncrash()\n")
    monkeypatch.syspath_prepend(tmp_path)
    status, result = check("explosive:make")
    assert status == 1 and re.search(f"while importing.*{CRASHED}", result["findings"][0]["problem"])


@pytest.mark.parametrize(
    ("flaw", "flags", "status", "name", "message"),
    [
        ("text", [], 0, "shared-memory", "at 'mission' is a Text"),
        ("heavy_info", ["--strict"], 1, "info-cost", r"The largest is info\['history'\]"),
    ],
)
@pytest.mark.slow
def test_warnings_fail_only_under_strict(flaw, flags, status, name, message, capfd):
    assert main(["check", f"{FAULTS}:Flawed", "--steps", "9", "--kwargs", f'{{"flaw": "{flaw}"}}', *flags]) == status
    assert re.search(rf"WARNING \[{name}\] .*{message}.*\n  What to do: ", out := capfd.readouterr().out)
    assert "0 faults and 1 warning (9 steps, 1 episode)" in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["NoSuchEnv-v0"], "neither a Gymnasium id nor module:factory"),
        (["CartPole-v1", "--kwargs", '{"mass": 1}'], "do not suit ENV 'CartPole-v1'"),
        (["CartPole-v1", "--kwargs", "[1]"], "must be a JSON object"),
    ],
)
def test_mistakes_on_the_command_line(command, message, capfd):
    assert main(["check", *command]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    ("second", "faults"), [([0], []), (["nan"], [r"the reward is NaN at index \[1\]"]), ([], [r"reward is array"])]
)
@pytest.mark.slow
def test_vector_rewards_and_a_reused_array(second, faults, check):
    status, result = check(f"{FAULTS}:Vectors", second=second)
    problems = [
        [one["problem"] for one in result["findings"] if one["severity"] == kind] for kind in ("fault", "warning")
    ]
    assert status == len(faults) == len(problems[0][:1]) and all(map(re.search, faults, problems[0]))
    assert all("share an object" in problem for problem in problems[1])


@pytest.mark.slow
def test_mo_gymnasium_has_no_fault(check):
    pytest.importorskip("mo_gymnasium")
    status, result = check("mo_gymnasium:deep-sea-treasure-v0")
    assert status == 0 and not any("reward" in finding["problem"] for finding in result["findings"])


def test_another_librarys_env_gets_the_line_to_write_and_no_empty_traceback(check):
    pytest.importorskip("pettingzoo")
    status, result = check("tests.integrations.teams:Skirmish")
    (finding,) = result["findings"]
    assert status == 1 and "`Team(env)`" in finding["problem"] and "Traceback" not in finding["problem"]


def test_an_unknown_id_is_told_of_modules(capfd):
    assert main(["check", "Unknown-v0"]) == 2 and "'package:Unknown-v0'" in capfd.readouterr().err


@pytest.mark.slow
def test_an_env_that_resumes_wrongly_only_in_a_later_episode(check):
    status, result = check(f"{FAULTS}:Forgetful", "--steps", "300", late=50)
    (finding,) = result["findings"]
    assert (status, result["resumable"], finding["check"]) == (0, False, "resume")
    assert re.search("came back, but gave other results .* when [12][0-9] more episodes had ended", finding["problem"])


@pytest.mark.slow
def test_a_seed_that_stops_reproducing_only_in_a_late_episode(check):
    status, result = check(f"{FAULTS}:Forgetful", "--steps", "400", cleared=False, late=30)
    assert status == 1 and "seeded again differs" in result["findings"][0]["problem"]


@pytest.mark.slow
def test_a_native_batch_is_recognised_and_checked(check):
    assert "vecenv.Batched('CartPole-v1')" in check("CartPole-v1")[1]["notes"][0]
    status, result = check("batched:CartPole-v1")
    assert (status, result["complete"], result["findings"]) == (0, True, []) and result["episodes"]


@pytest.mark.slow
@pytest.mark.parametrize(("env", "note"), [("Sleepy", "threaded=True"), ("Awaiting", "is async")])
def test_an_env_that_waits_gets_its_line(check, env, note):
    status, result = check(f"{FAULTS}:{env}")
    assert (status, result["resumable"]) == (0, True) and note in result["notes"][0]


@pytest.mark.slow
def test_checks_that_a_slow_env_has_no_time_for_are_named(capfd, monkeypatch):
    monkeypatch.setattr("vecenv.cli.check.trial._BUDGET", 0)
    monkeypatch.setattr("vecenv.cli.check.trial.SECONDS", 0.1)
    assert main(["check", f"{FAULTS}:Sleepy"]) == 0
    assert re.findall(r"\[(.*)\] was left out", capfd.readouterr().out) == ["gymnasium", "shared-state", "resume"]

"""The caller's side of `vecenv check`: it plays the env alone and beside others, and gathers the findings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vecenv.cli.check import audit, resuming
from vecenv.cli.check.audit import Audit, Finding, Notes
from vecenv.cli.targets import Target, UsageError
from vecenv.errors import EnvTimeout, WorkerDied
from vecenv.runner import VectorEnv
from vecenv.runner.backends import ShmemVectorEnv

_SEED = 0
SECONDS = 3.0  # of stepping, unless --steps is given
STEPS = 2000
_EPISODES = 5  # within SECONDS it goes on until as many have ended, since some faults show only in later ones
_BUDGET = 45.0  # seconds, in all. Unless --steps is given, a check that would pass them is left out
_CALLS_BY_GYMNASIUM = 30  # more than the resets and steps that its checker makes in one call

_SEED_ADVICE = (
    "Call super().reset(seed=seed), draw only from self.np_random, and do not depend on the clock, hash() or the order "
    "of a set"
)


class _Stopped(Exception):
    """The env failed, and later checks would only meet the same failure."""


def run(target: Target, num_envs: int | None, steps: int | None, timeout: float, strict: bool) -> dict[str, Any]:
    target.env_kwargs()  # a mistake in these is reported before any worker starts
    target.reference.file()
    check, complete = _Trial(target, num_envs, steps, timeout), False
    with contextlib.suppress(_Stopped):
        check.run()
        complete = True
    findings = sorted(check.findings, key=lambda finding: finding.severity)
    return {
        "env": target.env,
        "ok": not any(strict or finding.severity == "fault" for finding in findings),
        "complete": complete,
        "resumable": check.resumable,
        "steps": check.steps,
        "episodes": check.episodes,
        "notes": check.notes,
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }


class _Trial:
    def __init__(self, target: Target, num_envs: int | None, steps: int | None, timeout: float) -> None:
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self._started, self._making = time.monotonic(), 0.0  # the seconds that a worker and its env take to start
        self._async = False
        self.steps = self.episodes = 0
        self.resumable: bool | None = None  # not known where a fault is in the way
        self._target, self._num_envs, self._most_steps, self._timeout = target, num_envs, steps, timeout
        self._subjects: set[tuple[str, str]] = set()  # several envs report the same things
        self._played = 0  # steps since the last seeded reset
        self._slowest = 0.0  # seconds, of any reset or step
        self._reference: np.ndarray | None = None  # the first digests of a lone env, if they reproduce

    def run(self) -> None:
        shipment = self._alone()
        if shipment is None:
            self.notes.append("A native batch of one env was checked. It cannot be resumed in mid-episode")
            return
        with self._audits(1, env_timeout=self._patience()) as envs, self._failures("checking"):
            self.notes += envs.call("advise", self._target, self._num_envs or 16)[0]
        if not self._async and self._has_time("gymnasium", _CALLS_BY_GYMNASIUM):  # its checker does not await
            self._by_gymnasium()
        if isinstance(shipment, Finding):
            self.findings.append(shipment)
        elif self._has_time("shared-state", 4 * (self._num_envs or 2)):
            self._together(shipment)
        if self._reference is None:
            self.resumable = False  # the seed's finding says why
        elif all(finding.severity != "fault" for finding in self.findings) and self._has_time("resume", 20):
            with self._failures("resuming"):
                finding = resuming.finding(self._target, self.steps, self._timeout)
            self.resumable = finding is None
            self.findings += [finding] if finding else []

    def _has_time(self, check: str, calls: int) -> bool:
        if self._most_steps or time.monotonic() - self._started + 2 * self._making + calls * self._slowest < _BUDGET:
            return True
        self.notes.append(f"The env is slow, so the check [{check}] was left out. With --steps N, every check is made")
        return False

    def _patience(self) -> float:
        """For one call that resets and steps the env many times."""
        return self._timeout + 2 + _CALLS_BY_GYMNASIUM * self._slowest

    def _alone(self) -> bytes | Finding | None:
        """Two envs with one seed, each in a fresh process. Returns the factory as it would be sent to a worker."""
        with self._audits(2, num_workers=2) as envs:
            with self._failures("importing"):  # even the import of the user's module happens in a worker
                (shipment,) = envs.call_at([0], "shipment", self._target.factory)
            self._build(envs, self._target.factory)
            self._making = time.monotonic() - self._started
            digests = self._play(envs)
            self._async = envs.call_at([0], "is_async")[0]
            again = self._play(envs, self.steps)
            self._add(envs.call_at([0], "weigh_infos"))
            severity = "warning" if envs.call_at([0], "nondeterministic")[0] else "fault"
            if where := _divergence(digests[:, 0], digests[:, 1]):
                problem = f"the seed does not reproduce: two envs given the same seed and actions differ {where}"
                self.findings.append(Finding("seed", severity, problem, _SEED_ADVICE))
            elif where := _divergence(digests[:, 0], again[:, 0]):
                problem = f"the seed does not reproduce: an env that is seeded again differs from its first run {where}"
                advice = "Have reset(seed=...) clear all that earlier episodes left behind, in wrappers too"
                self.findings.append(Finding("seed", severity, problem, advice))
            else:
                self._reference = digests[:, 0]
        return shipment  # type: ignore[no-any-return]

    def _by_gymnasium(self) -> None:
        with self._audits(1, env_timeout=self._patience()) as envs:
            self._build(envs, self._target.factory)
            with self._failures("checking"):
                self._add(envs.call("conform"))

    def _together(self, shipment: bytes) -> None:
        """Several envs in one worker, from the factory as it arrives there."""
        count = self._num_envs or 2
        with self._audits(count, num_workers=1) as envs:
            with self._failures("importing"):
                if failure := envs.call_at([0], "receive", shipment)[0]:
                    self.findings.append(failure)
                    return
            if len(set(self._build(envs, functools.partial(audit.factory_of, shipment)))) < count:
                problem = "the factory returns the same env object every time"
                self.findings.append(Finding("factory", "fault", problem, "Make a new env in each call"))
                return
            if self._reference is None or any(finding.check == "global-randomness" for finding in self.findings):
                return  # a difference would say nothing new
            digests = self._play(envs, self.steps)
            if where := next(filter(None, (_divergence(self._reference, column) for column in digests.T)), None):
                problem = (
                    f"envs in one process affect each other: with the same seed, one differs from a lone env {where}"
                )
                advice = "Move class attributes and module globals to the instance, or pass num_workers=num_envs"
                self.findings.append(Finding("shared-state", "fault", problem, advice))

    @contextlib.contextmanager
    def _audits(self, count: int, **options: Any) -> Iterator[VectorEnv]:
        envs = ShmemVectorEnv([Audit] * count, **{"env_timeout": self._timeout, **options})
        try:
            yield envs
            with self._failures("closing"):
                envs.call("close")
        except _Stopped:
            envs.close(terminate=True)
            raise
        finally:
            envs.close()

    def _build(self, envs: VectorEnv, find_factory: Callable[[], Any]) -> tuple[int, ...]:
        with self._failures("making"):
            return envs.call("build", find_factory)

    def _play(self, envs: VectorEnv, steps: int | None = None) -> np.ndarray:
        """Digests of a seeded reset and the steps after it, shaped [time, envs]. Every env gets the same actions.

        The first run, which has no `steps`, sets how many the others repeat.
        """
        actions = np.zeros(envs.num_envs, np.int64)
        digests: list[np.ndarray] = []
        started = last = time.monotonic()
        ended, self._played = False, 0
        while self._played < steps if steps else not self._enough(last - started):
            with self._failures("stepping" if digests else "resetting"):
                if digests:
                    _, _, terminated, truncated, info = envs.step(actions)
                    self._played += not ended  # what follows an episode's end is its reset
                    ended = bool(terminated[0] or truncated[0])
                    if steps is None:
                        self.steps, self.episodes = self._played, self.episodes + ended
                else:
                    _, info = envs.reset(seed=[_SEED] * envs.num_envs)
            digests.append(info["digest"])
            if "findings" in info:
                self._add(info["findings"][info["_findings"]])
            self._slowest, last = max(self._slowest, time.monotonic() - last), time.monotonic()
        return np.array(digests)

    def _enough(self, seconds: float) -> bool:
        if self._most_steps:
            return self.steps >= self._most_steps
        return (self.steps > 0 and seconds > SECONDS) or (self.steps >= STEPS and self.episodes >= _EPISODES)

    def _add(self, reports: Iterable[Notes]) -> None:
        for notes in reports:
            for subject, finding in notes:
                if (finding.check, subject) not in self._subjects:
                    self._subjects.add((finding.check, subject))
                    self.findings.append(finding)

    @contextlib.contextmanager
    def _failures(self, doing: str) -> Iterator[None]:
        """Turn what the env does to its worker into a finding, and stop."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            target = self._target
            if doing == "making" and target.kwargs and "unexpected keyword argument" in str(error):
                raise UsageError(f"--kwargs {target.kwargs} do not suit ENV {target.env!r}: {error}") from error
            self.findings.append(self._failure(doing, error))
            raise _Stopped from error

    def _failure(self, doing: str, error: Exception) -> Finding:
        doing = "resetting" if getattr(error, "phase", "") == "autoreset" else doing
        when = f"while {doing} the env" + f", after {self._played} steps" * (doing in ("resetting", "stepping"))
        # The runner's own words for the env and the phase are about the stand-in.
        detail = _without_our_frames(str(error).partition(": ")[2])
        if isinstance(error, EnvTimeout):
            advice = "Remove the wait or the endless loop shown above. If the env is only slow, raise --timeout"
            return Finding("hang", "fault", f"a hang {when}: {detail}", advice)
        if isinstance(error, WorkerDied):
            advice = "Fix the exit or the native code that ends the process. To train on regardless, set max_restarts"
            return Finding("crash", "fault", f"a crash {when}: {detail}", advice)
        trace = _without_our_frames(str(error.__cause__ or "").partition("\n")[2])
        advice = "Fix the error shown above. To debug it, make the env with backend='dummy'"
        if 'File "' not in trace:  # we raised it, about what the env is or returns
            trace, advice = "", "Change the env or its factory as this says"
        return Finding("exception", "fault", f"{type(error).__name__} {when}: {error}\n{trace}".rstrip(), advice)


def _without_our_frames(trace: str) -> str:
    package = re.escape(str(Path(__file__).parents[2]) + os.sep)
    return re.sub(rf'\n  File "({package}|<string>).*(\n    .*)*|\s+Extension modules: .*', "", trace)


def _divergence(left: np.ndarray, right: np.ndarray) -> str | None:
    return next((one.partition(":")[0] for one, other in zip(left, right, strict=False) if one != other), None)

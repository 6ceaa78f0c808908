"""The one way in which everything is timed: contenders are built once and take turns, and medians are compared."""

from __future__ import annotations

import contextlib
import random
import statistics
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from vecenv.cli.bench import hosts
from vecenv.cli.bench.hosts import Entrant, Failed
from vecenv.cli.bench.task import Condition, Contender, Figures, Inference, Plan, Race, Task, installed
from vecenv.cli.targets import UsageError

# A peer whose turns in the heats all stay under this share of the best peer's speed cannot become the best.
_HEATS, _OUTCLASSED = 2, 0.6
_PATIENCE = 10  # a timeout of ours ends the whole benchmark, so it comes this much later
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"

Result = dict[str, Any]  # of one race under one condition, as --json prints it
_Turns = dict[str, list[Figures]]  # by contender


def run(title: str, race: Race, plan: Plan) -> Iterator[Result]:
    """A result for each of the plan's conditions, as soon as it is there."""
    plan = race.plan or plan
    sizes = {"num_envs": race.task.num_envs, "observation_bytes": race.task.layout.nbytes}
    contenders = [one for one in chosen(race.contenders, plan.only) if _takes_part(one, *plan.conditions)]
    with _Field(plan) as field:
        field.start(title, race.task, contenders)
        for condition in plan.conditions:
            with _other_load(condition.busy, race.task, plan.timeout * _PATIENCE):
                turns = field.measure(f"{title}, {condition.name}", condition)
            restless = [name for name, entrant in field.entrants.items() if entrant.restless]
            remarks = {"skipped": dict(field.skipped), "restless": restless}
            yield {"condition": condition.name} | sizes | _compared(contenders, turns) | remarks


def chosen(contenders: Iterable[Contender], only: Sequence[str]) -> list[Contender]:
    """Those that --only names: by their whole name, its first word or its last words, or as "peers"."""

    def is_named(one: Contender, word: str) -> bool:
        first = one.name.split()[0].rstrip(",")
        return word == first or f" {one.name}".endswith(f" {word}") or (word, one.role) == ("peers", "peer")

    return [one for one in contenders if not only or any(is_named(one, word) for word in only)]


def require_known(contenders: Sequence[Contender], only: Sequence[str]) -> None:
    for word in only:
        if not chosen(contenders, [word]):
            names = ", ".join(dict.fromkeys(repr(one.name) for one in contenders))
            raise UsageError(f"--only {word!r} names none of {names}")


def _takes_part(contender: Contender, *conditions: Condition) -> bool:
    # A reference has no batches on which to run a policy, unless it was made for one and so fixes its threads.
    return contender.role != "reference" or bool(contender.threads) or not all(one.thinks for one in conditions)


class _Field(contextlib.ExitStack):
    """The contenders that are still running, and why the others are not."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self.entrants: dict[str, Entrant] = {}
        self.skipped: dict[str, str] = {}

    def start(self, title: str, task: Task, contenders: Sequence[Contender]) -> None:
        libraries = [one.needs for one in contenders if one.needs]
        if any(condition.thinks for condition in self._plan.conditions):
            libraries.append(Inference.library_name())
        hosts.preload(libraries)
        with _progress(f"{title}: starting", contenders) as bar:
            for one in bar:
                bar.set_postfix_str(one.name)
                if one.needs and not installed(one.needs):
                    self.skipped[one.name] = "not installed"
                    continue
                self.entrants[one.name] = Entrant(one, self._plan.timeout * (1 if one.is_peer else _PATIENCE))
                self.push(self.entrants[one.name].close)
                self._attempt(one.name, Entrant.start, task)

    def measure(self, title: str, condition: Condition) -> _Turns:
        plan = self._plan
        names = [name for name, entrant in self.entrants.items() if _takes_part(entrant.contender, condition)]
        for name in names:
            self._attempt(name, Entrant.enter, condition)
        outclassed = self._outclassed(self._turns(f"{title}: heats", names, plan.seconds, _HEATS)) if plan.heats else {}
        names = [name for name in names if name not in outclassed]
        if plan.warm_up:
            self._turns(f"{title}: warming up", names, plan.warm_up, 1)
        return outclassed | self._turns(title, names, plan.seconds, plan.rounds)

    def _turns(self, title: str, names: list[str], seconds: float, rounds: int) -> _Turns:
        """Each round has a new order. A contender sits one out by returning no figures."""
        turns: _Turns = {name: [] for name in names}
        shuffler = random.Random(0)
        with _progress(title, [name for _ in range(rounds) for name in shuffler.sample(names, len(names))]) as bar:
            for name in bar:
                if figures := self._attempt(name, Entrant.turn, seconds, self._plan.lead_in):
                    turns[name].append(figures)
        return {name: each for name, each in turns.items() if name in self.entrants}

    def _outclassed(self, heats: _Turns) -> _Turns:
        who = {name: self.entrants[name].contender for name in heats}
        best = max((min(_speeds(each)) for name, each in heats.items() if who[name].role == "peer"), default=0.0)
        return {
            name: each for name, each in heats.items() if who[name].is_peer and max(_speeds(each)) < _OUTCLASSED * best
        }

    def _attempt(self, name: str, method: Callable[..., Any], *args: Any) -> Any:
        """A peer that fails leaves the race."""
        if name not in self.entrants:
            return None
        try:
            return method(self.entrants[name], *args)
        except Failed as failure:
            contender = self.entrants.pop(name).contender
            if not (contender.is_peer or contender.optional):
                raise Failed(f"{name}: {failure}") from None
            self.skipped[name] = str(failure).partition("\n")[0]
            return None


def _progress(title: str, items: Sequence[Any]) -> Any:
    """A bar on stderr. A log gets few of its lines."""
    return tqdm(items, title, leave=False, bar_format=_BAR, mininterval=0.2 if sys.stderr.isatty() else 10)


@contextlib.contextmanager
def _other_load(count: int, task: Task, timeout: float) -> Iterator[None]:
    with contextlib.ExitStack() as running:
        load = Entrant(Contender("other load", "reference", _spinning, copies=count), timeout)
        running.push(load.close)
        load.start(task)
        yield


def _spinning(task: Task) -> Any:
    def spin() -> None:
        while True:
            pass

    threading.Thread(target=spin, daemon=True).start()
    return contextlib.nullcontext()


def _speeds(turns: list[Figures]) -> list[float]:
    return [turn["steps_per_second"] for turn in turns]


def _compared(contenders: Sequence[Contender], turns: _Turns) -> Result:
    rows: dict[str, dict[str, Any]] = {}
    for one in contenders:
        if own := turns.get(one.name):
            medians = {key: statistics.median(turn[key] for turn in own) for key in own[0]}
            rows[one.name] = {"name": one.name, "role": one.role, **medians, "turns": _speeds(own)}
    best = fastest(rows.values(), "peer", "baseline")
    others = {"x_best_peer": best, "x_bare_loop": rows.get("bare loop"), "of_limit": rows.get("limit")}
    for row in rows.values():
        for key, other in others.items():
            row[key] = other and row["steps_per_second"] / other["steps_per_second"]
        row["spread"] = best and spread(row, best)
    return {"best_peer": best and best["name"], "runners": list(rows.values())}


def fastest(rows: Iterable[dict[str, Any]], *roles: str) -> Any:
    return max((row for row in rows if row["role"] in roles), key=lambda row: row["steps_per_second"], default=None)


def spread(row: dict[str, Any], other: dict[str, Any]) -> tuple[float, float] | None:
    """Where 90% of the ratios of their medians fall when the rounds are drawn again at random (the bootstrap)."""
    count = len(row["turns"])
    if row is other or count < 2 or count != len(other["turns"]):
        return None
    rounds = np.random.default_rng(0).integers(count, size=(1000, count))
    ours, theirs = (np.median(np.array(one["turns"])[rounds], axis=1) for one in (row, other))
    low, high = np.percentile(ours / theirs, [5, 95])
    return float(low), float(high)

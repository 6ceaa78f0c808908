"""One workload's contenders: built once, timed in turns under each condition, and reported."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from vecenv.bench import hosts
from vecenv.bench.conditions import Condition, Inference, other_load
from vecenv.bench.hosts import Entrant, Failed
from vecenv.bench.measure import Plan, aligned, in_turns, interval, progress
from vecenv.bench.task import Contender, Task
from vecenv.targets import UsageError

# A peer whose turns in the heats all stay under this share of the best peer's speed cannot become the best.
_HEATS, _OUTCLASSED = 2, 0.6
_PATIENCE = 10  # a timeout of ours ends the whole benchmark, so it comes this much later

Turns = dict[str, list[dict[str, float]]]  # contender -> the figures of each of its turns


def chosen(contenders: Iterable[Contender], only: Sequence[str]) -> list[Contender]:
    """Those that --only names: by their whole name, its first word or its last words, or as "peers"."""
    return [one for one in contenders if not only or any(_is_named(one, word) for word in only)]


def check_names(contenders: Sequence[Contender], only: Sequence[str]) -> None:
    for word in only:
        if not chosen(contenders, [word]):
            names = ", ".join(map(repr, dict.fromkeys(one.name for one in contenders)))
            raise UsageError(f"--only {word!r} names none of {names}")


def _is_named(contender: Contender, word: str) -> bool:
    name = contender.name
    return word == name.split()[0] or f" {name}".endswith(f" {word}") or (word, contender.role) == ("peers", "peer")


def race(title: str, task: Task, contenders: Sequence[Contender], plan: Plan, weigh: bool = False) -> dict[str, Any]:
    """The result under the plan's one condition."""
    (result,) = races(title, task, contenders, plan, weigh)
    return result


def races(
    title: str, task: Task, contenders: Sequence[Contender], plan: Plan, weigh: bool = False
) -> Iterator[dict[str, Any]]:
    """A result for each of the plan's conditions, as soon as it is there."""
    contenders = [
        one for one in chosen(contenders, plan.only) if any(_takes_part(one, each) for each in plan.conditions)
    ]
    with contextlib.ExitStack() as running:
        field = _Field(plan)
        field.start(title, task, contenders, running, weigh)
        for condition in plan.conditions:
            with other_load(condition.busy):
                turns = field.measure(f"{title}, {condition.name}", condition)
            result = _compared([one for one in contenders if one.name in turns], turns)
            for row in result["runners"] if weigh else ():
                row["memory_mb"] = field.memory[row["name"]] / 1e6
            sizes = {"num_envs": task.num_envs, "observation_bytes": task.observation_bytes}
            restless = [name for name, entrant in field.entrants.items() if entrant.restless]
            yield sizes | result | {"condition": condition.name, "skipped": dict(field.skipped), "restless": restless}


def _takes_part(contender: Contender, condition: Condition) -> bool:
    # A reference has no batches on which to run a policy, unless it was made for one and so fixes its threads.
    return not (condition.thinks and contender.role == "reference" and not contender.threads)


class _Field:
    """The contenders that are still running, and why the others are not."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.entrants: dict[str, Entrant] = {}
        self.skipped: dict[str, str] = {}
        self.memory: dict[str, int] = {}

    def start(
        self, title: str, task: Task, contenders: Sequence[Contender], running: contextlib.ExitStack, weigh: bool
    ) -> None:
        thinks = any(condition.thinks for condition in self._plan.conditions)
        hosts.preload([*(one.needs for one in contenders if one.needs), *[Inference.library_name()] * thinks])
        with progress(f"{title}: starting", len(contenders)) as bar:
            for one in contenders:
                bar.set_postfix_str(one.name)
                if one.needs and not importlib.util.find_spec(one.needs.partition(".")[0]):
                    self.skipped[one.name] = "not installed"
                else:
                    self.entrants[one.name] = entrant = Entrant(
                        one, self._plan.timeout * (1 if one.is_peer else _PATIENCE)
                    )
                    running.push(entrant.close)
                    self.memory[one.name] = self._attempt(one.name, Entrant.start, task, weigh)
                bar.update()

    def measure(self, title: str, condition: Condition) -> Turns:
        plan = self._plan
        names = [name for name, entrant in self.entrants.items() if _takes_part(entrant.contender, condition)]
        for name in names:
            self._attempt(name, Entrant.enter, condition)
        outclassed = self._outclassed(self._turns(f"{title}: heats", names, plan.seconds, _HEATS)) if plan.heats else {}
        names = [name for name in names if name not in outclassed]
        if plan.warm_up:
            self._turns(f"{title}: warming up", names, plan.warm_up, 1)
        return outclassed | self._turns(title, names, plan.seconds, plan.rounds)

    def _turns(self, title: str, names: list[str], seconds: float, rounds: int) -> Turns:
        turns = {name: functools.partial(self._attempt, name, Entrant.turn) for name in names if name in self.entrants}
        return {name: each for name, each in in_turns(title, turns, seconds, rounds).items() if name in self.entrants}

    def _outclassed(self, heats: Turns) -> Turns:
        roles = {name: self.entrants[name].contender for name in heats}
        best = max((min(_speeds(heats[name])) for name in heats if roles[name].role == "peer"), default=0.0)
        return {
            name: each
            for name, each in heats.items()
            if roles[name].is_peer and max(_speeds(each)) < _OUTCLASSED * best
        }

    def _attempt(self, name: str, method: Callable[..., Any], *args: Any) -> Any:
        """A peer that fails leaves the race."""
        if name not in self.entrants:
            return None
        try:
            return method(self.entrants[name], *args)
        except Failed as failure:
            if not self.entrants.pop(name).contender.is_peer:
                raise Failed(f"{name}: {failure}") from None
            self.skipped[name] = str(failure).partition("\n")[0]
            return None


def _speeds(turns: list[dict[str, float]]) -> list[float]:
    return [turn["steps_per_second"] for turn in turns]


def _compared(contenders: Sequence[Contender], turns: Turns) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    for one in contenders:
        own = turns[one.name]
        medians = {key: statistics.median(turn[key] for turn in own) for key in own[0]}
        rows.append({"name": one.name, "role": one.role, **medians, "turns": _speeds(own)})
    by_name = {row["name"]: row for row in rows}
    peers = [row for row in rows if row["role"] == "peer"]
    best = max(peers, key=lambda row: row["steps_per_second"], default=None)
    for row in rows:
        for key, other in {
            "x_best_peer": best,
            "x_bare_loop": by_name.get("bare loop"),
            "of_limit": by_name.get("limit"),
        }.items():
            row[key] = other and row["steps_per_second"] / other["steps_per_second"]
        row["spread"] = best and spread(row, best)
    return {"best_peer": best and best["name"], "runners": rows}


def spread(row: dict[str, Any], other: dict[str, Any]) -> tuple[float, float] | None:
    """The 90% interval of one's speed over the other's. None where a peer stopped after the heats."""
    if len(row["turns"]) != len(other["turns"]) or row is other:
        return None
    return interval(row["turns"], other["turns"])


def ratio(row: dict[str, Any], other: dict[str, Any], form: str = ".2f") -> str:
    """Such as "1.31 (1.25-1.40)"."""
    text, both = format(row["steps_per_second"] / other["steps_per_second"], form), spread(row, other)
    return f"{text} ({both[0]:{form}}-{both[1]:{form}})" if both else text


def row_of(result: dict[str, Any], name: str | None) -> Any:
    return next((row for row in result["runners"] if row["name"] == name), None)


def render(name: str, result: dict[str, Any]) -> str:
    columns = {"steps_per_second": ("steps/s", "{:,.0f}"), "x_best_peer": ("x best peer", "{:.2f}")}
    columns |= {"spread": ("90% within", "{0[0]:.2f}-{0[1]:.2f}"), "x_bare_loop": ("x bare loop", "{:.2f}")}
    columns |= {"of_limit": ("of the limit", "{:.0%}"), "memory_mb": ("memory, MB", "{:,.0f}")}
    rows = result["runners"]
    columns = {key: column for key, column in columns.items() if any(row.get(key) is not None for row in rows)}
    table = [[name, *(title for title, _ in columns.values())]]
    for row in rows:
        cells = ["" if row.get(key) is None else form.format(row[key]) for key, (_, form) in columns.items()]
        table.append([f"  {row['name']}", *cells])
    return "\n".join(aligned(table) + remarks(result))


def remarks(result: dict[str, Any]) -> list[str]:
    skipped = [f"  skipped {name}: {why}" for name, why in result["skipped"].items()]
    return skipped + [
        f"  {name} went on computing between its turns, at the others' cost" for name in result["restless"]
    ]

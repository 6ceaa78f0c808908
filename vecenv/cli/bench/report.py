"""The results of any race, as text and as Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv.cli.bench.race import Result, fastest, spread
from vecenv.evaluation.report import aligned

# What a turn may measure, with its title and format. A row is led by the first that it has.
FIGURES = {
    "seconds": ("seconds", ".2f"),
    "us": ("us a call", ",.1f"),
    "steps_per_second": ("steps/s", ",.0f"),
    "busy": ("workers in their envs", ".0%"),
    "memory_mb": ("memory, MB", ",.0f"),
    "bytes_per_step": ("bytes a step", ",.0f"),
    "parent_share": ("parent's CPU over the actors'", ".1%"),
    "open_steps": ("steps to play back", ",.0f"),
    "load_ms": ("loading, ms", ",.0f"),
    "play_ms": ("stepping as many, ms", ",.0f"),
}

Results = dict[str, Result]  # by the title of the race
_Row = dict[str, Any]


def text(title: str, result: Result) -> str:
    """One race's table."""
    cells = {row["name"]: _figures(row) | _ratios(row, result) for row in result["runners"]}
    columns = list(dict.fromkeys(column for each in cells.values() for column in each))
    rows = [[f"  {name}", *(each.get(column, "") for column in columns)] for name, each in cells.items()]
    return "\n".join([aligned([[title, *columns], *rows]), *(f"  {remark}" for remark in _remarks(result))])


def markdown(condition: str, results: Results) -> str:
    """One table, with a column for each race. Ours are bold, beside their ratio to the best peer."""
    cells: dict[str, dict[str, str]] = {}
    for title, result in results.items():
        for row in result["runners"]:
            (unit, lead), *others = _figures(row).items()
            if row["role"] == "ours":
                ratios = _ratios(row, result)
                lead = ", ".join(filter(None, [f"**{lead}**", ratios.pop(f"x {result['best_peer']}", None)]))
                others += ratios.items()
            for label, cell in [(unit, lead), *others]:
                cells.setdefault(f"{row['name']}: {label}", {})[title] = cell
    rows = [[name, *(each.get(title, "") for title in results)] for name, each in cells.items()]
    remarks = [f"{title}: {remark}" for title, result in results.items() for remark in _remarks(result)]
    return "\n\n".join([_markdown([[condition, *results], *rows]), *remarks])


def summary(conditions: dict[str, Results]) -> str:
    """Each race's first contender beside the best peer: in a line, or under several conditions in one table."""
    first = next(iter(conditions.values()))
    if len(conditions) == 1:
        return "\n".join(filter(None, (_verdict(title, result) for title, result in first.items())))
    rows = [[name] for name in conditions]
    for row, results in zip(rows, conditions.values(), strict=True):
        for result in results.values():
            best = _row(result, result["best_peer"])
            row.append(_ratio(result["runners"][0], best) if best else "")
    who = " or ".join(dict.fromkeys(one["runners"][0]["name"] for one in first.values() if one["runners"]))
    return _markdown([[f"{who}, times the best peer (90% interval)", *first], *rows])


def _verdict(title: str, result: Result) -> str:
    rows = result["runners"]
    if not result["best_peer"] or rows[0]["role"] != "ours":
        return ""
    rivals = {row["name"]: row for row in (_row(result, result["best_peer"]), fastest(rows, "peer", "tuned")) if row}
    ratios = " and ".join(f"{_ratio(rows[0], row)} times {name}" for name, row in rivals.items())
    return f"{title}: {rows[0]['name']} is {ratios}"


def _figures(row: _Row) -> dict[str, str]:
    cells = {title: format(row[key], form) for key, (title, form) in FIGURES.items() if key in row}
    if "seconds" in row:
        cells["seconds"] += f" ({1 / max(row['turns']):.2f}-{1 / min(row['turns']):.2f})"
    if "seconds" in row or "us" in row:
        del cells["steps/s"]  # it says the same
    return cells


def _ratios(row: _Row, result: Result) -> dict[str, str]:
    columns = {result["best_peer"]: (f"x {result['best_peer']}", ".2f"), "bare loop": ("x bare loop", ".2f")}
    columns["limit"] = ("of the limit", ".0%")
    return {title: _ratio(row, other, form) for name, (title, form) in columns.items() if (other := _row(result, name))}


def _ratio(row: _Row, other: _Row, form: str = ".2f") -> str:
    """Such as "1.31 (1.25-1.40)"."""
    ratio, both = format(row["steps_per_second"] / other["steps_per_second"], form), spread(row, other)
    return f"{ratio} ({both[0]:{form}}-{both[1]:{form}})" if both else ratio


def _row(result: Result, name: str | None) -> Any:
    return next((row for row in result["runners"] if row["name"] == name), None)


def _remarks(result: Result) -> list[str]:
    skipped = [f"skipped {name}: {why}" for name, why in result["skipped"].items()]
    return skipped + [f"{name} went on computing between its turns, at the others' cost" for name in result["restless"]]


def _markdown(table: Sequence[Sequence[str]]) -> str:
    head, *rows = (f"| {' | '.join(row)} |" for row in table)
    return "\n".join([head, "|---|" + "--:|" * (len(table[0]) - 1), *rows])

"""The results of an evaluation, in the order of its jobs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vecenv.data.episodes import Episode

_Z = 1.959964  # of a 95% interval
SUCCESS_KEYS = ("is_success", "success")


def success_of(episode: Episode) -> bool | None:
    for key in SUCCESS_KEYS:
        if episode.final_info.get(key) is not None:
            return bool(np.all(episode.final_info[key]))
    return None


def successes_of(episodes: Sequence[Episode]) -> np.ndarray | None:
    """As `Report.successes`."""
    told = [success_of(episode) for episode in episodes]
    return np.array([bool(one) for one in told]) if any(one is not None for one in told) else None


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `evaluate` returns. Everything is in the order of the jobs. Printed, it is a table with 95% intervals."""

    episodes: list[Episode]
    """Each job's record."""
    successes: np.ndarray | None
    """The last infos' `is_success` or `success`. False where one has neither, and None if none has."""
    videos: list[Path | None]
    """Each episode's video, if it has one."""
    envs: list[Any]
    """Each job's `env`."""

    def __len__(self) -> int:
        return len(self.episodes)

    @property
    def returns(self) -> np.ndarray:
        """Each episode's total reward."""
        return np.array([episode.total_reward for episode in self.episodes], np.float64)

    @property
    def lengths(self) -> np.ndarray:
        """Each episode's steps."""
        return np.array([episode.length for episode in self.episodes], np.int64)

    def by(self, key: str | Callable[[Episode], Any], *more: str | Callable[[Episode], Any]) -> dict[Any, Report]:
        """A report for each value of an option, of "seed" or "env", or of a function of the episode.

        Several keys give tuples. Printed, the result is a table with a row for each.
        """
        columns = [self._column(one) for one in (key, *more)]
        places: dict[Any, list[int]] = {}
        for place, value in enumerate(zip(*columns, strict=True) if more else columns[0]):
            places.setdefault(_hashable(value), []).append(place)
        title = ", ".join(one for one in (key, *more) if isinstance(one, str))
        return _Groups({value: self._take(some) for value, some in places.items()}, title, self)

    def _column(self, key: str | Callable[[Episode], Any]) -> list[Any]:
        if callable(key):
            return [key(episode) for episode in self.episodes]
        options = [episode.options or {} for episode in self.episodes]
        if not options or any(key in one for one in options):
            return [one.get(key) for one in options]
        if key in ("seed", "env"):
            return self.envs if key == "env" else [episode.seed for episode in self.episodes]
        known = [*dict.fromkeys(name for one in options for name in one), "seed", "env"]
        raise KeyError(f"no job has the option {key!r}. Group by one of {known}")

    def _take(self, places: list[int]) -> Report:
        episodes, videos, envs = ([each[i] for i in places] for each in (self.episodes, self.videos, self.envs))
        return Report(episodes, None if self.successes is None else self.successes[places], videos, envs)  # type: ignore[arg-type]

    def summary(self) -> dict[str, Any]:
        """The table's figures, as plain data. Intervals are Student's for means, and Wilson's for the success rate."""
        found: dict[str, Any] = {"count": len(self), "success_rate": None, "success_interval": None}
        if self.successes is not None:
            found["success_rate"], found["success_interval"] = _rate(self.successes)
        for name, values in [("return", self.returns), ("length", self.lengths)]:
            found[f"mean_{name}"], found[f"{name}_interval"] = _mean(values)
        return dict(plain(found))

    def to_records(self) -> list[dict[str, Any]]:
        """A plain dict for each episode, as `pandas.DataFrame` takes. Each option is a column."""
        records = []
        for place, episode in enumerate(self.episodes):
            record = {name: getattr(episode, name) for name in ("index", "seed", "length", "total_reward")}
            record["success"] = None if self.successes is None else self.successes[place]
            record |= {"terminated": episode.terminated, "env": self.envs[place], "video": self.videos[place]}
            record["final_info"] = episode.final_info
            for name, value in (episode.options or {}).items():
                record[f"options.{name}" if name in record else name] = value
            records.append(plain(record))
        return records

    def to_dict(self) -> dict[str, Any]:
        """The summary, and the records under "episodes", for `json.dump`."""
        return self.summary() | {"episodes": self.to_records()}

    def __repr__(self) -> str:
        return _table("", [("all", self)])


class _Groups(dict[Any, Report]):
    def __init__(self, groups: dict[Any, Report], title: str, whole: Report) -> None:
        super().__init__(groups)
        self._title, self._whole = title, whole

    def __repr__(self) -> str:
        return _table(self._title, [*self.items(), ("all", self._whole)])


def plain(value: Any) -> Any:
    """As JSON can hold it. A number that is not finite becomes None, and any other object its name or its text."""
    if hasattr(value, "tolist") and not isinstance(value, (type, np.longdouble)):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, (int, str)) else getattr(value, "__name__", str(value))


def _hashable(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return tuple((key, _hashable(value[key])) for key in sorted(value, key=str))
    return tuple(map(_hashable, value)) if isinstance(value, (list, tuple)) else value


def _mean(values: np.ndarray) -> tuple[Any, Any]:
    if len(values) < 2:
        return (values.mean(0) if len(values) else None), None
    freedom = len(values) - 1
    # Fisher's series for Student's quantile is within 0.2% from 3 degrees of freedom on.
    t = {1: 12.7062, 2: 4.3027}.get(freedom) or np.polyval([1.5895, 2.5558, 2.8225, 2.3723, _Z], 1 / freedom)
    with np.errstate(invalid="ignore"):
        mean, half = values.mean(0), t * values.std(0, ddof=1) / math.sqrt(len(values))
        return mean, [mean - half, mean + half]


def _rate(successes: np.ndarray) -> tuple[float, list[float]]:
    count, hits = len(successes), int(successes.sum())
    middle = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return hits / count, [max(0.0, middle - half), min(1.0, middle + half)]


def _table(title: str, reports: Sequence[tuple[Any, Report]]) -> str:
    columns = {"success": ("success_rate", ".1%"), "return": ("mean_return", ",.2f"), "length": ("mean_length", ",.1f")}
    if reports[-1][1].successes is None:
        del columns["success"]
    rows = [[title, "episodes", *(f"{name} (95% interval)" for name in columns)]]
    for value, report in reports:
        found = report.summary()
        cells = [_cell(found[key], found[f"{name}_interval"], form) for name, (key, form) in columns.items()]
        label = ", ".join(map(str, plain(value))) if isinstance(value, tuple) else str(plain(value))
        rows.append([label if label.isprintable() else repr(label), f"{len(report):,}", *cells])
    return aligned(rows)


def _cell(value: Any, interval: Any, form: str) -> str:
    def shown(number: Any) -> str:
        if isinstance(number, list):
            return f"[{', '.join(map(shown, number))}]"
        return "nan" if number is None else format(number, ".3g" if 0 < abs(number) < 0.1 and "f" in form else form)

    return shown(value) + (f" ({shown(interval[0])} to {shown(interval[1])})" if interval else "")


def aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]
    return "\n".join(line.rstrip() for line in lines)

"""One workload's contenders, run and reported."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv.bench.contenders import Contender, Task
from vecenv.bench.measure import aligned, take_turns


def race(task: Task, contenders: Sequence[Contender], seconds: float, rounds: int) -> dict[str, Any]:
    turns, skipped = {}, {}
    with contextlib.ExitStack() as running, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Peers first: they fork, and a fork makes our runners retire the slots that are on loan.
        for contender in sorted(contenders, key=lambda contender: contender.role in ("ours", "reference")):
            if contender.needs and not importlib.util.find_spec(contender.needs):
                skipped[contender.name] = "not installed"
            elif task.think and contender.role == "reference":
                continue  # a loop with no batches has nowhere to run a policy
            else:
                try:
                    turn = running.enter_context(contender.start(task))
                    turn(0.0)
                    turns[contender.name] = turn
                except Exception as error:
                    if contender.role in ("ours", "reference"):
                        raise
                    skipped[contender.name] = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        # A full collection would charge one contender for the objects of all.
        gc.collect()
        gc.freeze()
        running.callback(gc.unfreeze)
        rates = take_turns(turns, seconds, rounds)
    rows: list[dict[str, Any]]
    rows = [{"name": c.name, "role": c.role, "steps_per_second": rates[c.name]} for c in contenders if c.name in rates]
    best = max((row["name"] for row in rows if row["role"] == "peer"), key=rates.__getitem__, default=None)
    for row in rows:
        for key, other in {"x_best_peer": best, "x_bare_loop": "bare loop", "of_limit": "limit"}.items():
            row[key] = row["steps_per_second"] / rates[other] if other in rates else None
    sizes = {"num_envs": task.num_envs, "observation_bytes": task.observation_bytes}
    return sizes | {"best_peer": best, "runners": rows, "skipped": skipped}


def render(name: str, result: dict[str, Any]) -> str:
    columns = {"steps_per_second": ("steps/s", ",.0f"), "x_best_peer": ("x best peer", ".2f")}
    columns |= {"x_bare_loop": ("x bare loop", ".2f"), "of_limit": ("of the limit", ".0%")}
    columns |= {"memory_mb": ("memory, MB", ",.0f")}
    rows = result["runners"]
    columns = {key: column for key, column in columns.items() if rows and rows[0].get(key) is not None}
    table = [[name, *(title for title, _ in columns.values())]]
    for row in rows:
        cells = ["" if row.get(key) is None else format(row[key], form) for key, (_, form) in columns.items()]
        table.append([f"  {row['name']}", *cells])
    skipped = [f"  skipped {name}: {why}" for name, why in result["skipped"].items()]
    return "\n".join(aligned(table) + skipped)


def thinker(milliseconds: float) -> tuple[Callable[[], object] | None, str | None]:
    """Real inference that takes about this long on an idle machine, and what runs it. Its threads are the library's."""
    if not milliseconds:
        return None, None
    library: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else np
    weights, inputs = library.ones((256, 256)) / 256, library.ones((64, 256))

    def infer(layers: int) -> None:
        hidden = inputs
        for _ in range(layers):
            hidden = library.tanh(hidden @ weights)

    def layer_seconds() -> float:
        start = time.perf_counter()
        infer(20)
        return (time.perf_counter() - start) / 20

    layers = max(1, round(milliseconds / 1000 / min(layer_seconds() for _ in range(30))))
    return lambda: infer(layers), library.__name__

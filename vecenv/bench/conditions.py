"""What goes on around the envs while they are timed: a policy between the steps, and other load on the cores."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# It ends when its standard input does, and so with its parent, however that ends.
_SPIN = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.SIG_IGN)
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
print(flush=True)
while True:
    pass
"""


@dataclass(frozen=True)
class Condition:
    policy: bool = False  # the network of `policy.py` chooses the actions
    threads: int | None = None  # torch's; None leaves its default
    busy: int = 0  # processes that compute all the while
    layers: int = 0  # of `Inference` between the steps, for --policy-ms

    @property
    def thinks(self) -> bool:
        return self.policy or bool(self.layers)

    @property
    def name(self) -> str:
        parts = ["torch policy" if self.policy else "inference" if self.layers else "no policy"]
        parts += [f"{self.threads} thread{'s' * (self.threads != 1)}"] * bool(self.threads)
        parts += [f"{self.busy} busy process{'es' * (self.busy != 1)}"] * bool(self.busy)
        return ", ".join(parts)


PLAIN = Condition()
CONDITIONS = {
    "plain": PLAIN,
    "busy": Condition(busy=1),
    "policy": Condition(policy=True),
    "policy-busy": Condition(policy=True, busy=1),
    "policy1-busy": Condition(policy=True, threads=1, busy=1),
    "policy1": Condition(policy=True, threads=1),
}
HEADLINE = list(CONDITIONS)[:5]


@contextlib.contextmanager
def other_load(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as running:
        for _ in range(count):
            command = [sys.executable, "-S", "-c", _SPIN]
            process: Any = running.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            running.callback(process.kill)
            process.stdout.readline()
        yield


class Inference:
    """Matrix products that stand in for a policy of a given cost. Its threads are the library's."""

    def __init__(self) -> None:
        self.library: Any = importlib.import_module(self.library_name())
        self._weights, self._inputs = self.library.ones((256, 256)) / 256, self.library.ones((64, 256))

    @staticmethod
    def library_name() -> str:
        return "torch" if importlib.util.find_spec("torch") else "numpy"

    def __call__(self, layers: int) -> None:
        hidden = self._inputs
        for _ in range(layers):
            hidden = self.library.tanh(hidden @ self._weights)

    def layers_for(self, milliseconds: float) -> int:
        """How many take that long on an idle machine."""

        def layer_seconds() -> float:
            start = time.perf_counter()
            self(20)
            return (time.perf_counter() - start) / 20

        return max(1, round(milliseconds / 1000 / min(layer_seconds() for _ in range(30))))

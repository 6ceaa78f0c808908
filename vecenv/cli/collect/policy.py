"""--policy, where it runs in the command's own process. It is seeded and saved as an actor's is."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv.cli.collect.job import Job
from vecenv.collection.actors import randomness
from vecenv.collection.actors.messages import ActorInfo
from vecenv.collection.actors.policy import HostedPolicy
from vecenv.data.packing import pack_for_worker


class Policy:
    def __init__(self, job: Job, make_policy: Callable[[Any], Any]) -> None:
        if job.seed is not None:  # apart from the streams that the envs get from the same seed
            randomness.seed_globals(int(np.random.SeedSequence([job.seed, 1]).generate_state(1)[0]))
        info = ActorInfo(0, job.seed or 0, np.arange(job.num_envs, dtype=np.int64))
        self._hosted = HostedPolicy(pack_for_worker(make_policy), info, own_process=False, watched=False)
        self._streams = randomness.GlobalStreams(own_process=True)
        self.whole = True  # False once it has loaded a state that lacks some of it

    def __call__(self, obs: Any) -> Any:
        return self._hosted(obs)

    def state_dict(self) -> dict[str, Any]:
        saved = self._hosted.saved()
        if saved["unsaved"]:
            warnings.warn(
                f"--policy holds {', '.join(saved['unsaved'])}, which cannot be saved, so a run that goes on starts "
                "fresh episodes. Give the policy state_dict and load_state_dict methods",
                stacklevel=1,
            )
        return {"policy": saved, "streams": self._streams.saved()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.whole = self._hosted.load(state["policy"]) and not state["policy"]["unsaved"]
        self._streams.load(state["streams"], drew="torch" in state["streams"])

"""The flags of `vecenv collect`, and what is refused before any step is taken."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vecenv import arguments
from vecenv.buffers.checkpoint.containers import is_hdf5
from vecenv.cli.targets import Reference, Target, UsageError


@dataclass(frozen=True)
class Job:
    """Its paths are absolute, since the user's module, env or policy may change the working directory."""

    target: Target
    policy: Reference | None
    out: Path | None
    num_envs: int
    backend: str
    steps: int | None
    episodes: int | None
    seed: int | None
    capacity: int | None
    info_keys: list[str] | None
    minari: str | None
    actors: bool
    resume: bool
    save_every: float | None
    allow_pickle: bool

    def settings(self) -> dict[str, Any]:
        """What a run that resumes must repeat."""
        return {
            "ENV": self.target.env,
            "--kwargs": self.target.env_kwargs(),
            "--policy": self.policy and self.policy.text,
            "--seed": self.seed,
            "--actors": self.actors,
            "--capacity": self.capacity,
            "--info-keys": None if self.info_keys is None else sorted(set(self.info_keys)),
        }

    def check(self) -> None:
        """Refuse now what could otherwise be refused only after all the collecting."""
        out = self.out
        if self.resume and not out:
            raise UsageError("--resume needs --out FILE, which it saves to and goes on from")
        if not self.resume and (self.save_every is not None or self.allow_pickle):
            flag = "--allow-pickle" if self.allow_pickle else "--save-every"
            raise UsageError(f"{flag} would have no effect without --resume. Add that, or leave it out")
        if self.info_keys is not None and not (out or self.minari):
            raise UsageError("--info-keys would have no effect without --out or --minari. Add one, or leave it out")
        if out and (out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK)):
            raise UsageError(f"--out {str(out)!r} must name a file in a folder that exists and can be written to")
        try:
            if out and is_hdf5(str(out)):
                arguments.require("h5py", "hdf5", "--out with this ending")
            if self.minari:
                from vecenv.integrations.minari import check_new_id

                check_new_id(self.minari)
        except (ImportError, ValueError) as error:
            raise UsageError(str(error)) from error

    def check_spaces(self, envs: Any) -> None:
        if self.minari:
            from vecenv.integrations.minari import check_spaces

            try:
                check_spaces(envs.single_observation_space, envs.single_action_space, envs.single_reward_space)
            except ValueError as error:
                raise UsageError(f"--minari {self.minari!r} cannot be written: {error}") from error

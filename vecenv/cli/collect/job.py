"""The flags of `vecenv collect`, and what is refused before any step is taken."""

from __future__ import annotations

import argparse
import os
from typing import Any

from vecenv import arguments
from vecenv.buffers.checkpoint.containers import is_hdf5
from vecenv.cli.targets import Reference, Target, UsageError, mistakes

_DEFAULT_ENVS = 8


class Job(argparse.Namespace):
    """Its paths are absolute, since the user's module, env or policy may change the working directory."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(**vars(args))
        self.target, self.num_envs = Target(args.env, args.kwargs), args.num_envs or _DEFAULT_ENVS
        self.policy = args.policy and Reference("--policy", args.policy)
        self.out, self.dataset = args.out and args.out.absolute(), args.dataset and args.dataset.absolute()
        if args.minari and os.environ.get("MINARI_DATASETS_PATH"):
            os.environ["MINARI_DATASETS_PATH"] = os.path.abspath(os.environ["MINARI_DATASETS_PATH"])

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

    def require_same(self, saved: dict[str, Any]) -> None:
        for name, value in self.settings().items():
            if saved.get(name, value) != value:
                raise ValueError(f"it was collected with {name}={saved[name]!r}, and this run has {name}={value!r}")

    def check(self) -> None:
        """Refuse now what could otherwise be refused only after all the collecting."""
        out = self.out
        if self.dataset and (out or self.resume or self.capacity):
            raise UsageError("--dataset keeps every step, and goes on by itself. Drop --out, --resume and --capacity")
        if self.images and not self.dataset:
            raise UsageError("--images would have no effect without --dataset. Add that, or leave it out")
        if self.resume and not out:
            raise UsageError("--resume needs --out FILE, which it saves to and goes on from")
        if not self.resume and (self.save_every is not None or (self.allow_pickle and not self.dataset)):
            flag = "--allow-pickle" if self.save_every is None else "--save-every"
            raise UsageError(f"{flag} would have no effect without --resume. Add that, or leave it out")
        if self.info_keys is not None and not (out or self.dataset or self.minari):
            raise UsageError("--info-keys would have no effect without --out, --dataset or --minari. Add one")
        if out and (out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK)):
            raise UsageError(f"--out {str(out)!r} must name a file in a folder that exists and can be written to")
        with mistakes(ImportError, ValueError):
            if out and is_hdf5(str(out)):
                arguments.require("h5py", "hdf5", "--out with this ending")
            if self.minari:
                from vecenv.integrations.minari import check_new_id

                check_new_id(self.minari)

    def check_spaces(self, envs: Any) -> None:
        if self.minari:
            from vecenv.integrations.minari import check_spaces

            with mistakes(ValueError, lead=f"--minari {self.minari!r} cannot be written: "):
                check_spaces(envs.single_observation_space, envs.single_action_space, envs.single_reward_space)

"""Fast, exact parallel Gymnasium environments, with a collector, replay buffers, evaluation and datasets."""

from vecenv import moved
from vecenv.buffers import Batch, Hindsight, Mix, Normalizer, Prioritized, RateLimiter, ReplayBuffer, RolloutBuffer
from vecenv.buffers.dataset import Dataset
from vecenv.collection.actors import Actors
from vecenv.collection.collector import Collector
from vecenv.collection.policies import Decision
from vecenv.data.episodes import Episode, Job
from vecenv.envs.batch import Batched
from vecenv.errors import EnvError, EnvTimeout, NotEnoughData, RateLimited, SpaceMismatch, VecEnvError, WorkerDied
from vecenv.evaluation import evaluate
from vecenv.runner import VectorEnv
from vecenv.runner.backends import DummyVectorEnv, RayVectorEnv, ShmemVectorEnv, SubprocVectorEnv, make
from vecenv.runs import load_run, save_run

moved.register()

__version__ = "0.3.0"

__all__ = [
    "Actors",
    "Batch",
    "Batched",
    "Collector",
    "Dataset",
    "Decision",
    "DummyVectorEnv",
    "EnvError",
    "EnvTimeout",
    "Episode",
    "Hindsight",
    "Job",
    "Mix",
    "Normalizer",
    "NotEnoughData",
    "Prioritized",
    "RateLimited",
    "RateLimiter",
    "RayVectorEnv",
    "ReplayBuffer",
    "RolloutBuffer",
    "ShmemVectorEnv",
    "SpaceMismatch",
    "SubprocVectorEnv",
    "VecEnvError",
    "VectorEnv",
    "WorkerDied",
    "evaluate",
    "load_run",
    "make",
    "save_run",
]

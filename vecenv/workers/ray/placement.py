"""Where Ray puts our actors, the runner's and the shards' alike, and the options that none of them may change."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray._private import ray_constants, services
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# Each actor is new, and runs each call once and in order. Else a call could be repeated or swapped unnoticed.
FIXED_OPTIONS = {
    "max_restarts": 0,
    "max_task_retries": 0,
    "max_concurrency": 1,
    "allow_out_of_order_execution": False,
    "get_if_exists": False,
}
_PLACING_OPTIONS = {"scheduling_strategy", "label_selector", "placement_group", "accelerator_type"}


def connect() -> None:
    """Unless the user has connected: join the cluster that `ray.init()` would, or else start a private one."""
    if ray.is_initialized():
        return
    if services.get_ray_address_from_environment(None, None) in (None, "local"):
        _start_private()
    else:
        ray.init(address="auto")  # which never starts one


def _start_private() -> None:
    """Whoever can talk to a Ray can run code as its user. So this one asks for a token, and listens on loopback."""
    version = tuple(int(part) for part in ray.__version__.split(".")[:2])
    mode = os.environ.get("RAY_AUTH_MODE", "token")
    if version < (2, 59) or mode.lower() != "token":
        cause = f"Ray {ray.__version__}" if version < (2, 59) else f"RAY_AUTH_MODE={mode}"
        raise RuntimeError(
            f"no Ray is running, and with {cause} a new one would let anyone who can reach it run code. Use Ray 2.59 "
            "or later with RAY_AUTH_MODE unset, set RAY_ADDRESS to your cluster, or call ray.init() yourself first"
        )
    # Ray swaps 127.0.0.1 for the machine's outward address unless this switch, which it reads on import, is off.
    switch, was_on = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, ray_constants.ENABLE_RAY_CLUSTER
    before = os.environ.get(switch)
    try:
        os.environ[switch], ray_constants.ENABLE_RAY_CLUSTER = "0", False
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_on
        del os.environ[switch]
        if before is not None:
            os.environ[switch] = before


def connection() -> tuple[str, str] | None:
    """What tells one `ray.init` from the next. An actor's handle is of no use after its own, and starts a new Ray."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()  # each new cluster numbers its jobs from 1


def forbidden_option(options: Mapping[str, Any]) -> str | None:
    """The name of a fixed option that these would change."""
    return next((name for name, value in FIXED_OPTIONS.items() if options.get(name, value) != value), None)


def needs_of(options: Mapping[str, Any]) -> dict[str, float]:
    """The resources that an actor with these options reserves."""
    needs = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    return {name: amount for name, amount in (needs | (options.get("resources") or {})).items() if amount}


def room_for(needs: dict[str, float]) -> dict[str, int]:
    """For each node's id, how many actors with these needs it could hold if it had no other work."""
    return {
        node["NodeID"]: int(min(node["Resources"].get(k, 0) / v for k, v in needs.items()) + 1e-9)  # 0.3 / 0.1 < 3
        for node in ray.nodes()
        if node["Alive"]
    }


def places(needs: dict[str, float]) -> list[str]:
    """A node id for each actor that the cluster has room for, the nodes taking turns. By default, one per CPU."""
    room = room_for({"CPU": 1} | needs)
    return [node for turn in range(max(room.values())) for node, count in room.items() if turn < count]


def spread(index: int, options: Mapping[str, Any], nodes: Sequence[str], *, weightless: bool = False) -> dict[str, Any]:
    """Options that give actor `index` its turn among `nodes`, unless its own `options` say where it goes.

    Ray has no reason of its own to spread actors that reserve no CPU.
    """
    if _PLACING_OPTIONS & options.keys():
        return {}
    if needs_of(options) or not nodes:
        return {"scheduling_strategy": "SPREAD"}
    return preferring(nodes[index % len(nodes)], weightless=weightless)


def preferring(node: str, *, weightless: bool = False) -> dict[str, Any]:
    """Options for this node, or another if it is gone.

    A `weightless` actor needs no free CPU even to start. It reserves a byte, or Ray would not heed the preference.
    """
    strategy = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}
    return strategy | {"num_cpus": 0, "memory": 1} if weightless else strategy

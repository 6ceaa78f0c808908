"""A local Ray cluster of several nodes: on loopback, with no usage reports, and with a temporary home."""

import contextlib
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support import ROOT

# Read when Ray is imported. Without the first, Ray swaps 127.0.0.1 for the machine's outward address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Ray reports that reporting is off, too. An address with no scheme fails before any connection.
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "nowhere"
# By default Ray's workers give way to every other process, such as the tests that run beside them.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112


def add_node(cluster, num_cpus=2, **options):
    node = cluster.add_node(num_cpus=num_cpus, node_ip_address="127.0.0.1", **options)
    cluster.wait_for_nodes()
    return node


@contextlib.contextmanager
def private_home():
    """An environment in which a new Ray finds no other, and contacts nothing."""
    home = tempfile.mkdtemp(prefix="ray")  # short, since socket paths go under it
    # Without this file, Ray asks the cloud providers' metadata addresses where it runs, even with reporting off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT)}.items():
                patch.setenv(name, value)
            yield
    finally:
        shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def running_cluster(head_cpus=4):
    """A `ray.cluster_utils.Cluster` of one node, with this process connected to it."""
    import ray
    from ray.cluster_utils import Cluster

    with private_home():
        head = {"num_cpus": head_cpus, "node_ip_address": "127.0.0.1", "include_dashboard": False}
        # No exit hook: Python 3.14 drops those in a forked child, which crashes as it frees the hook's gRPC client.
        cluster = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
        try:
            ray.init(address=cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            gc.collect()  # else a later test's forked child may finalize Ray's clients, which crashes it

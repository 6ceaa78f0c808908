"""Which Ray is joined or started for a user who has not connected. `ray.init` is only recorded: none starts here."""

import os

import pytest

from tests.ray_cluster import private_home

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]
SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@pytest.fixture
def inits(monkeypatch):
    import ray
    from ray._private import ray_constants, services

    def record(**options):
        calls.append((options, ray_constants.ENABLE_RAY_CLUSTER, os.environ.get(SWITCH)))

    calls = []
    monkeypatch.setattr(ray, "init", record)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "__version__", "2.59.0")
    monkeypatch.setattr(services, "find_gcs_addresses", set)
    for name in ("RAY_ADDRESS", "RAY_AUTH_MODE"):
        monkeypatch.delenv(name, raising=False)
    with private_home():
        yield calls


def connect():
    from vecenv.workers.ray import placement

    placement.connect()


@pytest.mark.parametrize("address", ["", "local"])
@pytest.mark.parametrize(("version", "mode"), [("2.58.1", "token"), ("2.9.0", "token"), ("2.61.0", "disabled")])
def test_no_ray_is_started_without_authentication(inits, monkeypatch, version, mode, address):
    monkeypatch.setattr("ray.__version__", version)
    monkeypatch.setenv("RAY_AUTH_MODE", mode)
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(RuntimeError, match=r"anyone who can reach it.*ray\.init\(\) yourself"):
        connect()
    assert not inits


def test_a_new_ray_is_kept_on_loopback_and_the_settings_are_put_back(inits, monkeypatch):
    from ray._private import ray_constants

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv(SWITCH)
    connect()
    assert inits == [({"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}, False, "0")]
    assert ray_constants.ENABLE_RAY_CLUSTER and SWITCH not in os.environ


def test_any_version_joins_the_users_cluster(inits, monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.49.0")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    connect()
    assert [options for options, *_ in inits] == [{"address": "auto"}]

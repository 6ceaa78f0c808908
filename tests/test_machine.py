"""A container's limits, read from folders laid out as the kernel's are."""

import pytest

from tests.buffers.support import CHOICE, POINT
from vecenv import ReplayBuffer, system
from vecenv.system import machine


@pytest.fixture
def container(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(system.quotas, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system.quotas, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.delenv("VECENV_AVAILABLE_MEMORY", raising=False)
    return lay_out


V2 = {"job/memory.current": "990", "job/memory.stat": "anon 100\nshmem 90\nactive_file 700\ninactive_file 100"}
V1 = {
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "990",
    "memory/job/memory.stat": "active_file 1\ninactive_file 1\ntotal_active_file 700\ntotal_inactive_file 100",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job", V2 | {"job/memory.max": "1000", "job/memory.high": "max"}, 810),
        ("0::/job", V2 | {"job/memory.max": "max", "job/memory.high": "900"}, 710),
        ("0::/job/step", V2 | {"job/memory.max": "1000", "job/memory.high": "900"}, 710),
        ("4:memory:/job", V1, 810),
    ],
)
def test_page_cache_is_available_up_to_the_lower_limit(container, membership, files, expected):
    container(membership, files)
    assert machine.available_memory() == expected


@pytest.mark.parametrize("listed", ["cpuacct,cpu", "cpu,cpuacct"])
@pytest.mark.parametrize("mounted", ["cpu,cpuacct", "cpuacct,cpu", "cpu"])
def test_a_quota_is_found_under_any_name_of_its_mount(container, monkeypatch, listed, mounted):
    monkeypatch.setattr(system, "allowed_cores", lambda: range(64))
    quota = {f"{mounted}/job/cpu.cfs_quota_us": "250000", f"{mounted}/job/cpu.cfs_period_us": "100000"}
    container(f"3:{listed}:/job", quota)
    assert machine.usable_cores() == 3


def test_the_refusal_can_be_overridden(container, monkeypatch):
    container("4:memory:/job", V1)
    with pytest.raises(MemoryError, match="VECENV_AVAILABLE_MEMORY"):
        ReplayBuffer(10, POINT, CHOICE)
    monkeypatch.setenv("VECENV_AVAILABLE_MEMORY", "16e9")
    assert ReplayBuffer(10, POINT, CHOICE).capacity == 10
    for wrong in ("16G", "-1", "nan"):
        monkeypatch.setenv("VECENV_AVAILABLE_MEMORY", wrong)
        with pytest.raises(ValueError, match=f"VECENV_AVAILABLE_MEMORY must be .* got '{wrong}'"):
            ReplayBuffer(10, POINT, CHOICE)

import pytest

from raygpu.hardware import host


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A machine with 64 cores, and a way to write its cgroup files."""
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_with_no_limit_all_cores_count(cgroups):
    cgroups({"own": "0::/job\n", "job/cpu.max": "max 100000"})
    assert host.usable_cores() == 64


def test_a_limit_on_an_ancestor_binds(cgroups):
    cgroups({"own": "0::/job/step\n", "job/cpu.max": "650000 100000", "job/memory.max": "4096"})
    assert (host.usable_cores(), host.usable_memory()) == (6, 4096)


def test_cgroup_version_1(cgroups):
    quota = {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    cgroups({"own": "3:cpu,cpuacct:/docker/abc\n", **quota})
    assert host.usable_cores() == 3


def test_slurms_allotment_binds(cgroups, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "12")
    assert host.usable_cores() == 12


@pytest.mark.parametrize(
    "variables", [{"MEM_PER_NODE": "12"}, {"MEM_PER_CPU": "3", "CPUS_ON_NODE": "4"}]
)
def test_slurms_memory_binds_with_no_cgroup(cgroups, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert host.usable_memory() == 12 * 2**20

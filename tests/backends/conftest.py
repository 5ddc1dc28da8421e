import shutil

import pytest
import yaml

from raygpu import list_runs
from raygpu.clusters.cluster import Cluster
from tests.support import hosts, services


@pytest.fixture(scope="package")
def bed(nvml_library):
    if reason := hosts.why_not():
        pytest.skip(reason)
    with hosts.three_hosts(nvml_library) as bed:
        yield bed


@pytest.fixture(scope="package")
def slurm_config(bed):
    if not shutil.which("slurmctld", path="/usr/sbin"):
        pytest.skip("needs Slurm")
    services.start_slurm(bed)
    return bed.config(provider="slurm", login="cpu", home=str(bed.folder / "shared-home"))


@pytest.fixture
def project(home, tmp_path, monkeypatch):
    """An empty working folder. Call it with a config's keys to get that config's path."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)

    def config(**keys):
        (path := tmp_path / "lab.yaml").write_text(yaml.safe_dump(keys))
        return path

    yield config
    for run in list_runs():
        run.cancel()
    for cluster in Cluster.all():
        cluster.down()

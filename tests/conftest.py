import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from raygpu.hardware.detection import visible_gpus

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not visible_gpus():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty RAYGPU_HOME, with nothing of the developer's own set-up in the environment."""
    for name in [name for name in os.environ if name.startswith(("RAYGPU_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("RAYGPU_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real tables are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the NVML stub needs a C compiler")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).parent / "support" / "nvml.c"
    command = ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source]
    subprocess.run(command, check=True, timeout=60)
    return folder


@pytest.fixture
def fake_gpus(nvml_library, monkeypatch):
    """Call it with the cards' names. Processes started after that find them through NVML."""

    def install(*names, visible=None):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library))
        monkeypatch.setenv("STUB_GPUS", ",".join(names))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return install


@pytest.fixture
def mlflow_client(raygpu_session_cluster):
    from tests.support.tracking import client_for

    return client_for(raygpu_session_cluster.home)


@pytest.fixture(scope="module")
def driver(raygpu_session_cluster):
    """This process as a plain Ray driver. The module's trainings share one tracker, for speed."""
    from raygpu.tracking.store import Store
    from raygpu.tracking.tracker import Tracker

    with raygpu_session_cluster.connected(), Tracker.started(Store.current()) as tracker:
        os.environ.update(tracker.variables())
        yield raygpu_session_cluster

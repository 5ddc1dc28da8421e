"""A Torch training that outlives its Slurm job."""

import shutil

import pytest

from raygpu import list_runs, ray_launch
from raygpu.train import Torch
from tests.support.commands import ROOT
from tests.support.faults import with_faults

pytestmark = pytest.mark.backend


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "time_limit", "cause"),
    [
        ("wait_to_be_stopped", "2", "its cluster is near its time limit"),
        ("be_cancelled_by_slurm", "10", "Starting again: retry 1"),
    ],
    ids=["time limit", "SIGTERM"],
)
def test_it_saves_in_time_and_goes_on_in_a_new_job(
    bed, slurm_config, project, fault, time_limit, cause
):
    cluster = project(**slurm_config, time_limit=time_limit)
    shutil.copytree(ROOT / "tests/support", "tests/support")
    (shared := bed.folder / fault).mkdir()
    options = {"params": {"loaders": 1}, "workers": 2, "storage": shared, "track": False}
    trainer = Torch(with_faults(shared, **{fault: 10}), metric="val_loss", **options)
    launch = ray_launch(gpus=2, simulate=True, cluster=cluster, retries=1, track=False)
    result = launch(lambda: trainer.fit()).distributed()
    logs = list_runs()[0].logs()
    assert cause in logs
    assert "goes on from step 11." in logs
    assert len(result.curves["loss"]) == 24

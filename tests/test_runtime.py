from raygpu import runtime
from tests.support.commands import python


def test_outside_a_launch_the_world_is_one_process(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (runtime.get_global_rank(), runtime.get_local_rank(), runtime.get_node_rank()) == (
        0,
        0,
        0,
    )
    assert (runtime.get_world_size(), runtime.get_local_world_size()) == (1, 1)
    assert runtime.get_device() == "cpu"


def test_outside_a_launch_the_device_is_the_first_gpu(fake_gpus):
    fake_gpus("Tesla T4")
    assert python("-c", "import raygpu; print(raygpu.runtime.get_device())").stdout == "cuda:0\n"

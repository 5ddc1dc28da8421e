import pytest

from raygpu import GPUType
from raygpu.hardware.catalog import known_memory, matches, type_name


@pytest.mark.parametrize(
    ("wanted", "device", "expected"),
    [
        ("h100", "NVIDIA H100 80GB HBM3", True),
        (GPUType.A10, "NVIDIA A10G", True),
        ("A10G", "NVIDIA A10", False),
        ("A10", "NVIDIA A100-SXM4-40GB", False),
        ("L4", "NVIDIA L40S", False),
        ("v100", "Tesla V100-SXM2-16GB", True),
        ("A100-80GB", "NVIDIA A100-SXM4-80GB", True),
        ("A100-80GB", "NVIDIA A100-SXM4-40GB", False),
        ("rtx4090", "NVIDIA GeForce RTX 4090", True),
        ("H200", "NVIDIA GH200 480GB", False),
        (None, "anything", True),
    ],
)
def test_matching(wanted, device, expected):
    assert matches(wanted, device) is expected


def test_short_names():
    assert type_name("NVIDIA A100-SXM4-40GB") == "A100"
    assert type_name("NVIDIA GeForce RTX 4090") == "RTX-4090"


def test_memory():
    gigabytes = {kind.value: kind.memory / 1e9 for kind in GPUType}
    assert gigabytes == {
        "A10": 24,
        "A10G": 24,
        "T4": 16,
        "L4": 24,
        "L40S": 48,
        "V100": 16,
        "A100": 40,
        "H100": 80,
        "H200": 141,
        "B200": 180,
    }
    assert known_memory("a100-80gb") == 80e9
    assert known_memory("RTX 4090") is None

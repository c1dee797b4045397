"""GPU health, through the real pynvml and a mock of the driver's library."""

from pathlib import Path

import pytest


@pytest.fixture
def probe(work):
    work.spawn("cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", Path(__file__).with_name("nvml_mock.c")).ends(0)
    flags = ["--backend=gloo", "--nproc-per-node=1", "--library-path=."]
    return lambda gpus: work.forgelaunch("probe", *flags, env={"CUDA_VISIBLE_DEVICES": gpus})


def test_lost_gpus_and_ecc_errors_are_faults_and_the_rest_are_warnings(probe):
    report = probe("GPU-consumer,GPU-ecc,GPU-lost,GPU-hot,GPU-held").ends(69).report
    said = [[each["summary"].partition(" ")[2] for each in report[field]] for field in ("faults", "warnings")]
    assert said[0] == [
        "has 2 uncorrectable ECC errors on GPU 1 (GPU-ecc).",
        "has lost GPU 2 (GPU-lost): it has fallen off the bus.",
    ]
    assert said[1] == ["has GPU 3 throttled: temperature.", "has GPU 4 held by process 4242."]
    assert report["nodes"][0]["driver"] == "580.1"


def test_a_wedged_driver_is_named_at_its_deadline(work, probe):
    assert "GPU driver that gives no answer" in probe("GPU-wedged").ends(69).err
    assert work.processes() == []

"""GPU health, through the real pynvml and a mock of an old driver's library, which lacks most functions."""

import json
import sys
from pathlib import Path

import pytest


@pytest.fixture
def probe(work):
    work.spawn("cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", Path(__file__).with_name("nvml_mock.c")).ends(0)
    flags = ["--backend=gloo", "--nproc-per-node=1", "--library-path=."]
    return lambda gpus, **env: work.forgelaunch("probe", *flags, env={"CUDA_VISIBLE_DEVICES": gpus, **env})


def test_a_lost_gpu_is_a_fault_and_the_rest_are_warnings(probe):
    report = probe("GPU-consumer,GPU-ecc,GPU-lost,GPU-hot,GPU-held").ends(69).report
    said = [[each["summary"].partition(" ")[2] for each in report[field]] for field in ("faults", "warnings")]
    assert said[0] == ["has lost GPU 2 (GPU-lost): it has fallen off the bus."]
    assert said[1] == [
        "has 2 uncorrectable ECC errors on GPU 1 (GPU-ecc).",
        "has GPU 3 throttled: temperature.",
        "has GPU 4 held by process 4242.",
    ]
    assert report["nodes"][0]["driver"] == "580.1"


@pytest.mark.fresh("template")
def test_a_wedged_driver_is_named_at_its_deadline(work, probe):
    assert "GPU driver that gives no answer" in probe("GPU-wedged", FORGELAUNCH_NVML_TIMEOUT="5").ends(69).err
    assert work.processes() == []


def test_a_driver_without_the_list_of_processes_loses_only_that_check(work):
    flags = ["-shared", "-fPIC", "-DnvmlDeviceGetComputeRunningProcesses_v3=absent", "-o", "libnvidia-ml.so.1"]
    work.spawn("cc", *flags, Path(__file__).with_name("nvml_mock.c")).ends(0)
    query = work.spawn(sys.executable, "-m", "forgelaunch.host.nvml", "GPU-ecc", env={"LD_LIBRARY_PATH": "."})
    assert json.loads(query.ends(0).out)["gpus"][0]["ecc_errors"] == 2

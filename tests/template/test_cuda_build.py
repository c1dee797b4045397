"""A CUDA build of torch over a mock driver: CUDA is never initialized before a fork."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.cuda_build, pytest.mark.fresh]

SCRIPT = """
import ctypes
preloaded = "torch" in sys.modules
import torch
initialized = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "initialized")
before = initialized.value
torch.cuda.is_available()
note("seen", {"warm": preloaded, "before": before, "after": initialized.value})
"""


@pytest.fixture
def run(work):
    work.spawn("cc", "-shared", "-fPIC", "-o", "libcuda.so.1", Path(__file__).with_name("cuda_mock.c")).ends(0)
    del work.environ["CUDA_VISIBLE_DEVICES"]
    return lambda *flags: work.run(2, "--backend=gloo", "--library-path=.", *flags, work.script(SCRIPT)).ends(0)


def test_a_warm_worker_finds_cuda_untouched(work, run):
    run()
    # `after` shows that the mock does notice when torch initializes CUDA.
    assert work.notes("seen") == {rank: {"warm": True, "before": 0, "after": 1} for rank in (0, 1)}


@pytest.mark.parametrize(
    "text", ["import torch; torch.cuda.is_available()", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"]
)
def test_a_preload_that_initializes_cuda_makes_the_start_cold(work, run, text):
    work.write("eager.py", text)
    assert "preloading eager initializes CUDA" in run("--preload=eager").err
    assert work.notes("seen") == {rank: {"warm": False, "before": 0, "after": 1} for rank in (0, 1)}


def test_gpus_that_the_driver_does_not_show_are_a_fault_in_a_job_that_asks_for_nccl(work):
    launch = work.forgelaunch(
        "run", "--backend=nccl", work.script('note("ran")'), env={"CUDA_VISIBLE_DEVICES": "GPU-absent"}
    ).ends(69)
    assert (launch.fault["kind"], work.notes("ran")) == ("gpu", {})
    assert "LD_LIBRARY_PATH" in launch.fault["fix"]

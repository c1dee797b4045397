"""A few seeds of the chaos benchmark."""

import sys

import pytest
from support import ROOT

BENCHMARK = ROOT / "benchmarks/bench_chaos.py"
OURS_ARE_STRUCK = pytest.mark.fresh("launcher", "node")
pytestmark = [pytest.mark.kernel, pytest.mark.compiler]


@pytest.fixture
def chaos(work, root):
    if work.spawn("losetup", "--find").process.wait():
        pytest.skip("the chaos benchmark needs a loop device")

    def right_runs(*arguments):
        # Below pytest's temp folder, the path of a DataLoader's socket would be too long.
        launch = work.spawn(sys.executable, BENCHMARK, *arguments, env={"FORGELAUNCH_REPORT": None, "TMPDIR": None})
        launch.process.wait()
        return launch.ends(0).err.count(": right")

    return right_runs


@pytest.mark.parametrize(
    ("what", "shape"), [pytest.param("harm", "loaders", marks=[OURS_ARE_STRUCK, pytest.mark.long]), ("faults", "ddp")]
)
def test_on_gloo(chaos, what, shape):
    assert chaos(what, "--seeds=2", "--shapes", shape) == 2


@OURS_ARE_STRUCK
@pytest.mark.emulated
def test_on_emulated_gpus(work, chaos):
    del work.environ["CUDA_VISIBLE_DEVICES"]
    assert chaos("harm", "--seeds=1", "--shapes=ddp") == 1

import contextlib
import os
import tempfile

import hypothesis
import pytest
import scripted
from lab import gpukit, labkit, preimport
from lab.slurmkit import Slurm
from support import Workspace, plain_environment

# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=fuzz explores instead.
_QUIET = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, **_QUIET)
hypothesis.settings.register_profile("fuzz", derandomize=False, max_examples=10_000, **_QUIET)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
SERVERS = "PYTEST_PREIMPORT_FOLDER"


def pytest_addoption(parser):
    parser.addoption("--fresh", action="store_true", help="each process makes its own imports; see lab/preimport.py")


def pytest_configure(config):
    """All of xdist's processes share the servers of the first."""
    if not hasattr(config, "workerinput"):
        undo = contextlib.ExitStack()
        config.add_cleanup(undo.close)
        os.environ[SERVERS] = folder = undo.enter_context(tempfile.TemporaryDirectory())
        undo.enter_context(preimport.serving(folder, plain_environment() | {"TMPDIR": folder}))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI everything that a test needs is installed, so a skip would hide something."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("kernel"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier is every test that starts no process, and the few that are marked."""
    for item in items:
        if {"work", "root", "states"}.isdisjoint(item.fixturenames):
            item.add_marker("quick")
    items.sort(key=lambda item: "states" not in item.fixturenames)  # that fixture takes minutes, so it must not be last


def assert_no_internal_error(request, found):
    """forgelaunch survives an error of its own, so no test would notice one by itself."""
    if request.node.get_closest_marker("internal_error"):
        assert found, "the test is marked internal_error, but there was none"
    else:
        assert not found, "\n".join(found)


@pytest.fixture
def work(request, tmp_path_factory):
    """The folder's name is short, since a DataLoader's socket lies below it, and such a path has at most 107 bytes."""
    servers = preimport.addresses(os.environ[SERVERS], compiler=bool(request.node.get_closest_marker("compiler")))
    for mark in request.node.iter_markers("fresh"):
        servers = {kind: address for kind, address in servers.items() if kind not in (mark.args or servers)}
    workspace = Workspace(tmp_path_factory.mktemp("w"), {} if request.config.getoption("fresh") else servers)
    yield workspace
    workspace.close()
    assert_no_internal_error(request, workspace.internal_errors())


@pytest.fixture
def root():
    if reason := labkit.why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def make_lab(root):
    with contextlib.ExitStack() as labs:
        yield lambda nodes, **options: labs.enter_context(labkit.Lab(nodes, **options))


@pytest.fixture
def make_slurm(work, make_lab):
    return lambda nodes, version="24.11": Slurm(work, make_lab(nodes, slurm=version))


@pytest.fixture
def gpus(work):
    assert gpukit.gpu_count(), "these tests need a GPU build of torch, and a GPU or tests/lab/fakegpu/run"
    del work.environ["CUDA_VISIBLE_DEVICES"]
    work.environ |= {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "NCCL_"))}
    return gpukit.Gpus(work)


@pytest.fixture
def emulated(gpus):
    assert gpukit.is_emulated(), "these tests inject faults, so they need tests/lab/fakegpu/run"
    return gpus


@pytest.fixture
def world(request):
    made = []
    yield lambda size, **options: made.append(scripted.World(size, **options)) or made[-1]
    for each in made:
        each.close()
    faults = [fault for each in made for fault in (*each.report.warnings, *each.report.faults)]
    assert_no_internal_error(request, [fault.detail for fault in faults if fault.kind == "internal"])

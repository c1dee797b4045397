import collections
import contextlib
import os

import hypothesis
import pytest
import scripted
from lab import gpukit, labkit
from lab.slurmkit import Slurm
from support import Workspace

# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=fuzz explores instead.
_QUIET = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, **_QUIET)
hypothesis.settings.register_profile("fuzz", derandomize=False, max_examples=10_000, **_QUIET)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI everything that a test needs is installed, so a skip would hide something."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("kernel"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sorts the tests into tiers. The quick one is every test that starts no process, and the few that are marked."""
    cases_seen = collections.Counter()
    for item in items:
        if {"work", "root", "states"}.isdisjoint(item.fixturenames):
            item.add_marker("quick")
        if limit := item.get_closest_marker("long_after"):
            cases_seen[item.function] += 1
            if cases_seen[item.function] > limit.args[0]:
                item.add_marker("long")


@pytest.fixture
def work(tmp_path_factory):
    """The folder's name is short, since a DataLoader's socket lies below it, and such a path has at most 107 bytes."""
    workspace = Workspace(tmp_path_factory.mktemp("w"))
    yield workspace
    workspace.close()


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
def world():
    made = []
    yield lambda size, **options: made.append(scripted.World(size, **options)) or made[-1]
    for each in made:
        each.close()

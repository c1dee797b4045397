"""Templates on the hosts that ssh and SLURM reach."""

import pytest
from support import TRAINER

GLOO = "--backend=gloo"


@pytest.mark.compiler
@pytest.mark.parametrize("way", ["ssh", "slurm"])
def test_a_trainer_trains_warm_on_two_hosts(work, make_slurm, make_lab, way):
    lab = make_slurm(2).lab if way == "slurm" else make_lab(2)
    on, flags = (
        ([*lab.on("login"), "salloc", "-N2"], []) if way == "slurm" else (lab.on("login"), ["--hosts=node[01-02]"])
    )
    report = work.forgelaunch("run", GLOO, "--nproc-per-node=1", *flags, work.script(TRAINER), on=on).ends(0).report
    assert ["transformers" in node["imported_ahead"] for node in report["nodes"]] == [True, True]
    (_, first), (_, second) = work.notes("result").values()
    assert first == second


def test_warm_reaches_the_hosts_that_hold_a_template(work, make_lab):
    login = make_lab(2).on("login")
    work.forgelaunch("run", "--hosts=node[01-02]", "--keep-warm=200", work.script("import torch"), on=login).ends(0)
    listed = work.forgelaunch("warm", on=login, env={"COLUMNS": "300"}).ends(0).out
    assert [listed.count(word) for word in ("node01", "node02", "train.py")] == [1, 1, 2]
    assert work.forgelaunch("warm", "--stop", on=login).ends(0).out.startswith("Stopped 2 templates")
    work.await_no_process()
    assert "No template" in work.forgelaunch("warm", on=login).ends(0).out

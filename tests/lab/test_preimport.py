"""If the short cut past the imports were missed, the other tests would only be slower."""

import pytest


@pytest.mark.parametrize("forks", [3, pytest.param(0, marks=pytest.mark.fresh)])
def test_the_processes_are_forks_of_the_servers_unless_the_test_is_fresh(work, make_lab, pytestconfig, forks):
    script = work.script('note("place", [os.uname().nodename, os.getcwd()]); await_file("go"); sys.exit(3)')
    launch = work.forgelaunch("run", "--hosts=node01:1", script, on=make_lab(1).on("login"))
    assert work.await_notes(launch, "place", 1) == {0: ["node01", str(work.path)]}
    processes = work.processes()
    taken_over = [each for each in processes if each.parent() not in processes]
    found = sum("lab/preimport.py" in " ".join(each.parent().cmdline()) for each in taken_over)
    assert found == (0 if pytestconfig.getoption("fresh") else forks)
    work.write("go", "")
    assert launch.ends(3).report["nodes"][0]["start"] == "warm"

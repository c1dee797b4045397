from forgelaunch.diagnosis import goodput
from forgelaunch.protocol.evidence import Progress


def test_each_phase_names_its_slowest_host_and_a_slow_start_its_longest_phase():
    times = goodput.StartTimes(check_s=0.5, last_in_check="a", imports={"a": 3, "b": 2})
    progress = {0: Progress(joining_s=1, group_s=20.1, first_step_s=21), 1: Progress(group_s=20, first_step_s=22)}
    found = times.performance({"a": 0.1, "b": 1}, progress, {0: "a", 1: "b"})
    assert found.phases == {"join": 1, "imports": 3, "gate": 0.5, "script": 20.1, "first_step": 2}
    assert "".join(found.slowest_hosts.values()) == "baabb"
    assert "20 s for the script to make its process group, with b" in goodput.slow_start_text(found, 2)
    assert goodput.slow_start_text(found, 1).endswith("process group")
    assert goodput.slow_start_text(times.performance({"a": 1}, {}, {0: "a"}), 1) == ""

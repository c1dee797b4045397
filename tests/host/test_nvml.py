"""GPU health, through the real pynvml and the emulated NVML."""

import re
import sys

import pytest

pytestmark = pytest.mark.emulated


@pytest.fixture
def ail(work, emulated):
    work.environ["FAKEGPU_NVML"] = str(work.path / "nvml")
    return lambda *lines: work.write("nvml", "\n".join(lines))


def said(faults):
    return [re.sub(r" \(GPU-[^)]*\)", "", each["summary"].partition(" ")[2]) for each in faults]


def test_what_the_driver_calls_unusable_is_a_fault_and_the_rest_a_warning(work, ail):
    holder = work.spawn("sleep", "999").process.pid
    ail(
        "gpu=0 ecc=2 remap-pending=1 pcie=8",
        "gpu=1 no-handle=999",
        f"gpu=2 recovery=1 nvlinks=12 holder={holder}",
        "gpu=3 remap-failed=1 fabric-state=1",
    )
    report = work.forgelaunch("probe").ends(69).report
    assert said(report["faults"]) == [
        "has lost GPU 1: NVML gives no handle for it (Unknown Error).",
        "has a driver that asks for a reset, for GPU 2.",
        "has faulty memory on GPU 3, which could not be remapped.",
    ]
    assert [each for each in said(report["warnings"]) if "CPU" not in each] == [
        "has a row of memory on GPU 0 that waits to be remapped.",
        "has 2 uncorrectable ECC errors on GPU 0.",
        f"has GPU 2 held by process {holder} (sleep).",
        "has not registered GPU 3 with the NVLink fabric.",
        "has 12 active NVLinks on GPU 2, where its peers have 18.",
        "has a PCIe link of x8 to GPU 0, where its peers have x16.",
    ]


def test_only_the_jobs_gpus_count_and_a_check_can_be_left_out(work, ail):
    ail("gpu=0 recovery=1 ecc=1", "gpu=1 remap-failed=1")
    launch = work.run(1, "--skip-check=gpu-recovery", work.script('note("ran")')).ends(0)
    assert said(launch.report["warnings"]) == ["has 1 uncorrectable ECC error on GPU 0."]


def test_a_job_on_the_cpu_is_not_refused_for_a_gpu(work, ail):
    ail("gpu=0 recovery=2")
    launch = work.run(1, "--backend=gloo", work.script("")).ends(0)
    assert said(launch.report["warnings"]) == ["has a driver that asks for a reboot of the host, for GPU 0."]


def test_the_gpus_are_asked_again_before_a_restart(work, ail):
    script = work.script('note("ran", ATTEMPT); open("nvml", "w").write("gpu=0 recovery=1"); sys.exit(1)')
    launch = work.run(1, "--max-restarts=3", script).ends(69)
    assert (launch.fault["kind"], work.notes("ran")) == ("gpu", {0: 0})


@pytest.mark.fresh("template")
def test_a_wedged_driver_is_named_though_it_holds_up_torch_too(work, ail):
    ail("gpu=0 slow-start=999")
    launch = work.run(1, work.script(""), env={"FORGELAUNCH_NVML_TIMEOUT": "3"}).ends(69)
    assert (said(launch.report["faults"]), work.processes()) == (["has a GPU driver that gives no answer in 3 s."], [])


def test_fewer_gpus_than_device_files_are_named(work, emulated, root):
    devices = "mount -t tmpfs dev /mnt; cp -a /dev/null /dev/zero /dev/*random /dev/fd /dev/std* /mnt; mkdir /mnt/shm; "
    devices += 'touch /mnt/nvidia{0,1,2}; mount --move /mnt /dev; exec "$@"'
    enter = ["unshare", "--mount", "bash", "-ec", devices, "-"]
    launch = work.forgelaunch("run", work.script('note("ran")'), on=enter, env={"FAKEGPU_DEVICES": "2"}).ends(0)
    assert (said(launch.report["warnings"]), len(work.notes("ran"))) == (["has 3 GPUs, but torch sees only 2."], 2)


def test_the_emulation_raises_new_xids_and_no_old_ones(work, ail):
    ail("gpu=1 xid=31")
    listen = """
        import pynvml as nvml
        nvml.nvmlInit()
        events = nvml.nvmlEventSetCreate()
        nvml.nvmlDeviceRegisterEvents(nvml.nvmlDeviceGetHandleByIndex(1), nvml.nvmlEventTypeXidCriticalError, events)
        try:
            nvml.nvmlEventSetWait_v2(events, 50)
        except nvml.NVMLError_Timeout:
            with open("nvml", "w") as file:
                file.write("gpu=1 xid=79")
            print(nvml.nvmlEventSetWait_v2(events, 5000).eventData)
    """
    assert work.spawn(sys.executable, work.write("listen.py", listen)).ends(0).out == "79\n"

"""One node: from the command line to a script that runs."""

import os
import socket
import stat
import sys
import sysconfig

import pytest
from support import EXAMPLE

DUMP = 'note("env", dict(os.environ))'


@pytest.mark.fresh
@pytest.mark.core
def test_the_example_trains_behind_the_health_check_and_leaves_nothing(work):
    launch = work.run(2, EXAMPLE, "--steps", "100").ends(0)
    losses = [float(line.split()[-1]) for line in launch.out.splitlines() if " loss " in line]
    assert losses[-1] < losses[0] / 3
    assert (work.path / "checkpoints/example.pt").exists()
    (healthy,) = launch.err.splitlines()
    assert ("gloo all-reduce in" in healthy, launch.report["performance"]["steps"]) == (True, 100)
    report = launch.report
    assert (report["schema"], report["status"], report["exit_code"], report["fault"]) == (1, "ok", 0, None)
    assert [(n["workers"], n["interface"], n["address"], n["start"]) for n in report["nodes"]] == [
        (2, "lo", "127.0.0.1", "warm")
    ]
    assert "torch._dynamo" in report["nodes"][0]["imported_ahead"]
    assert report["health"]["backend"] == "gloo"
    assert report["health"]["seconds"] > 0
    assert work.processes() == []
    assert os.listdir(work.path / f"tmp/forgelaunch-{os.getuid()}") == []
    assert not list((work.path / "tmp").glob("torchelastic*"))


@pytest.mark.core
@pytest.mark.parametrize(
    "way", [["--start=warm", "train.py"], ["--start=cold", "-m", "train"], ["--no-python", sys.executable, "train.py"]]
)
def test_arguments_arrive_byte_for_byte(work, way):
    work.script('note("argv", [os.fsencode(each).hex() for each in sys.argv[1:]])', torch=False)
    words = [
        b"--log",
        b"x",
        b"--r=16",
        b"",
        b"$$ $local_rank ${RANK}",
        b"--",
        b"-m",
        b"--help",
        b"a b\n'\"",
        b"\xff\xfe",
        b"--nnodes=9",
    ]
    work.run(1, *way, *words).ends(0)
    assert work.notes("argv")[0] == [word.hex() for word in words]


@pytest.mark.fresh
def test_the_environment_is_in_place_before_exec(work):
    script = work.script("""
        note("env", dict(os.environ))
        note("at_exec", open("/proc/self/environ").read().split("\\0"))
        path = os.environ["FORGELAUNCH_HOSTFILE"]
        note("hosts", [open(path).read(), os.stat(os.path.dirname(path)).st_mode])
    """)
    work.write("forgelaunch.toml", 'library_path = ["lib"]\n[env]\nNCCL_DEBUG = "WARN"\nNCCL_ALGO = "Tree"')
    given = {"LD_LIBRARY_PATH": ":/old::/older:", "NCCL_ALGO": "Ring", "PET_ROLE": "trainer", "PET_MAX_RESTARTS": "4"}
    launch = work.run(2, "--library-path", "/first", "--env", "A=b=c", "--rdzv_id", "job7", script, env=given).ends(0)
    env = work.notes("env")[1]
    assert f"LD_LIBRARY_PATH=/first:{work.path}/lib:/old:/older" in work.notes("at_exec")[1]
    expected = {
        **{"A": "b=c", "NCCL_DEBUG": "WARN", "NCCL_ALGO": "Ring", "OMP_NUM_THREADS": "1", "PET_ROLE": "trainer"},
        **{"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": None, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"},
        **{"ROLE_NAME": "trainer", "TORCHELASTIC_MAX_RESTARTS": "4", "TORCHELASTIC_RUN_ID": "job7"},
        **{"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "TORCH_FR_BUFFER_SIZE": "2000"},
    }
    assert {name: env.get(name) for name in expected} == expected
    assert env["TORCH_FR_DUMP_TEMP_FILE"].startswith(launch.report["run_dir"])
    assert "NCCL_ALGO is set in the environment" in launch.err
    text, mode = work.notes("hosts")[0]
    assert (text, stat.S_IMODE(mode)) == (f"{socket.gethostname()} slots=2\n", 0o700)


def test_interface_none_exports_nothing_and_the_given_port_is_seen(work):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
        busy = work.run(1, f"--master-port={port}", work.script(DUMP)).ends(2)
    assert f"cannot listen on port {port}" in busy.err
    work.run(1, "--interface=none", f"--master_port={port}", "train.py").ends(0)
    env = work.notes("env")[0]
    assert env["MASTER_PORT"] == str(port)
    assert not [name for name in env if name.endswith("IFNAME")]


def test_listed_gpus_that_torch_cannot_see_are_a_warning_unless_a_backend_is_asked_for(work):
    script, gpus = work.script(DUMP), {"CUDA_VISIBLE_DEVICES": "GPU-8f6e,MIG-4b1d,7"}
    assert "libcuda.so.1" in work.forgelaunch("run", "--backend=nccl", script, env=gpus).ends(69).err
    assert work.notes("env") == {}
    assert "but torch sees none" in work.run(4, script, env=gpus).ends(0).err
    assert len(work.notes("env")) == 4
    work.forgelaunch("run", "--backend=gloo", "--virtual-local-rank", script, env=gpus).ends(0)
    assert [work.notes("env")[rank]["CUDA_VISIBLE_DEVICES"] for rank in range(3)] == ["GPU-8f6e", "MIG-4b1d", "7"]


def test_ten_launches_at_once(work):
    command = ["--no-python", "sh", "-c", "echo $MASTER_PORT; until [ -e go ]; do sleep 0.2; done"]
    launches = [work.run(1, *command) for _ in range(10)]
    for launch in launches:
        launch.sees(r"(?m)^\d+$")
    work.write("go", "")
    assert len({launch.ends(0).out for launch in launches}) == 10


def test_a_host_name_that_does_not_resolve_and_a_very_long_tmpdir_change_nothing(work, make_lab):
    lab, long = make_lab(1), work.path / ("d" * 200) / ("e" * 200)
    long.mkdir(parents=True)
    lab.run("node01", "hostname", "nowhere")
    script = work.script('note("sum", step())', join=True)
    work.run(2, script, on=lab.on("node01"), env={"TMPDIR": str(long)}).ends(0)
    assert work.notes("sum") == {0: 2, 1: 2}


@pytest.mark.core
def test_torchruns_own_logging_flags_work(work):
    script = work.script('print("out", RANK); print("err", RANK, file=sys.stderr)')
    launch = work.run(2, "--log-dir", "logs", "-r", "0:1", "--tee=1:3", script).ends(0)
    (first,) = (work.path / "logs").glob("*/attempt_0/0/stdout.log")
    assert first.read_text() == "out 0\n"
    assert launch.out == "[default1]:out 1\n"
    assert {"err 0", "[default1]:err 1"} <= set(launch.err.splitlines())


def test_tee_reaches_its_end_for_a_reader_that_is_slower_than_the_job(work):
    script = work.script('for number in range(40_000): print(number, "x" * 70)\nnote("done")')
    slow = "until [ -e done.0 ]; do sleep 0.1; done; sleep 5; tail -n 1"
    launch = work.spawn("bash", "-o", "pipefail", "-c", f"forgelaunch run --no-health --tee=3 {script} | ({slow})")
    assert launch.ends(0).out == f"[default0]:39999 {'x' * 70}\n"


def test_a_python_built_for_an_old_libc_works(work):
    work.customize("import os\nvars(os).pop('memfd_create', None)")  # as conda's is
    work.run(1, "--start=cold", work.script('note("ran")', torch=False)).ends(0)
    assert work.notes("ran") == {0: None}


def test_workers_can_use_an_interpreter_without_forgelaunch(work):
    work.spawn(sys.executable, "-m", "venv", "--without-pip", "other").ends(0)
    python = str(work.path / "other/bin/python")
    script = work.script('note("python", sys.executable)', torch=False)
    assert "No module named 'torch'" in work.run(1, "--python", python, script).ends(69).err
    (packages,) = work.path.glob("other/lib/*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    work.run(1, "--python", python, script).ends(0)
    assert work.notes("python") == {0: python}

"""What one node has compiled reaches the next through --compile-cache."""

import _ctypes
import os
from pathlib import Path

from forgelaunch import files
from forgelaunch.node import compile_cache

COMPILES = """
import pathlib
folders = [pathlib.Path(os.environ[name]) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]
note("found", sorted(path.read_text() for folder in folders for path in folder.glob("ab/*")))
for folder in folders:
    (folder / "ab").mkdir(parents=True, exist_ok=True)
    (folder / "ab" / sys.argv[1]).write_text(f"{folder.name} {sys.argv[1]}")
"""


def on_a_fresh_node(work, name):
    (work.path / name).mkdir()
    return work.run(1, "--no-health", "--compile-cache=shared", "train.py", name, env={"TMPDIR": str(work.path / name)})


def test_a_fresh_node_starts_with_what_others_compiled_and_a_damaged_cache_costs_a_warning(work):
    work.script(COMPILES)
    work.write(f"shared/{compile_cache._ARCHIVE}", "not an archive")
    assert "is passed over: it cannot be read" in on_a_fresh_node(work, "first").ends(0).err
    assert on_a_fresh_node(work, "second").ends(0).report["warnings"] == []
    assert work.notes("found") == {0: ["inductor first", "triton first"]}
    assert os.listdir(work.path / "shared") == [compile_cache._ARCHIVE]
    assert len(compile_cache.unpack(work.path / "shared" / compile_cache._ARCHIVE, work.path / "third")) == 4


def test_a_file_that_may_be_half_written_is_not_saved(tmp_path):
    library = Path(_ctypes.__file__).read_bytes()
    contents = {
        "old.so": (library, 100),
        "new.so": (library, 200),
        "cut.so": (library[:999], 100),
        "old.lock": (b"", 100),
    }
    for name, (data, written) in contents.items():
        (tmp_path / name).write_bytes(data)
        os.utime(tmp_path / name, (written, written))
    assert compile_cache.settled_files(tmp_path, before=150) == {"old.so"}


def test_machine_code_reaches_only_the_kind_of_cpu_that_built_it(tmp_path, monkeypatch):
    def visit(cpu, node):
        monkeypatch.setattr(compile_cache, "_folder_of_cpu", lambda: f"cpu-{cpu}/")
        names, kernel = compile_cache.unpack(tmp_path / "all.tar", tmp_path / node), tmp_path / node / "inductor/k.so"
        kernel.parent.mkdir(parents=True, exist_ok=True)
        if not kernel.exists():
            kernel.write_text(node)
        compile_cache.pack(names | {"inductor/k.so"}, tmp_path / node, tmp_path / "all.tar")
        return kernel.read_text()

    assert [visit(cpu, node) for cpu, node in zip("xyxy", "abcd", strict=True)] == list("abab")


def test_a_folders_disk_is_that_of_the_nearest_mount():
    mounts = "/dev/a / ext4 rw\nsrv:/ /my\\040home nfs4 rw\ntmpfs /my\\040home/fast tmpfs rw\n"
    paths = ("/my home/me/.triton", "/my home/fast/x", "/my homestead")
    assert [files.disk_kind(path, mounts) for path in paths] == ["nfs4", "tmpfs", "ext4"]

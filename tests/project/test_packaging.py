"""What is installed runs the example far from the checkout."""

import os
import shutil
import sysconfig
import venv

from support import EXAMPLE, ROOT

OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet"]


def as_git_url(work, source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--message=A copy"]):
        work.spawn(*git, *words).ends(0)
    return f"git+file://{source}"


def test_an_install_from_git_runs_the_example(work):
    """pip goes by way of a wheel."""
    source, target = work.path / "source", work.path / "venv"
    shutil.copytree(ROOT / "forgelaunch", source / "forgelaunch")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    venv.create(target, symlinks=True)
    site = next(target.glob("lib/*/site-packages"))
    # torch and pip are borrowed. The checkout is not, since .pth files in a borrowed folder are not read.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    work.spawn(
        target / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", as_git_url(work, source)
    ).ends(0)
    shutil.rmtree(source)

    launch = work.spawn(target / "bin/forgelaunch", "run", shutil.copy(EXAMPLE, work.path)).ends(0)
    assert "step 300 loss" in launch.out
    work.spawn(target / "bin/forgelaunch", "report").ends(0)
    assert os.access(site / "forgelaunch/cli/wrapping/torchrun", os.X_OK)
    for shipped in ("forgelaunch/py.typed", "forgelaunch/diagnosis/signatures.toml", "forgelaunch-*/licenses/LICENSE"):
        assert list(site.glob(shipped))

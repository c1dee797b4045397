"""Imports point one way, as docs/architecture.md says."""

import ast
import re
import sys

import pytest
from support import ROOT

PACKAGE = ROOT / "forgelaunch"
LAYERS = re.findall(r"^\| `([a-z]+)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)


def imports(folder):
    for path in (PACKAGE / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_the_architecture_page_lists_every_folder():
    assert set(LAYERS) == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_imports_only_from_those_below_it_and_only_cli_draws(folder):
    names = list(imports(folder))
    assert {name[1] for name in names if name[0] == "forgelaunch"}.isdisjoint(LAYERS[: LAYERS.index(folder)])
    assert folder == "cli" or {name[0] for name in names}.isdisjoint({"typer", "rich"})


def test_the_modules_beside_the_folders_import_none_of_them():
    assert {name[1] for name in imports("") if name[0] == "forgelaunch"}.intersection(LAYERS) == {"cli"}  # __main__'s


def test_the_launcher_and_the_node_never_import_torch(work):
    ours = [path for path in PACKAGE.glob("*/*.py") if path.parent.name not in ("worker", "dist")]
    modules = ", ".join(f"forgelaunch.{path.parent.name}.{path.stem}" for path in ours)
    assert (
        work.spawn(sys.executable, "-c", f"import sys, {modules}; print('torch' in sys.modules)").ends(0).out
        == "False\n"
    )

"""Imports point one way, as docs/architecture.md says."""

import ast
import collections
import graphlib
import re
import sys

import pytest
from support import ROOT

PACKAGE = ROOT / "forgelaunch"
LAYERS = re.findall(r"^\| `([a-z]+)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)


def imports(folder):
    for path in (PACKAGE / folder).glob("**/*.py" if folder else "*.py"):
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


def test_no_module_imports_another_that_imports_it_back():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.glob("*/**/*.py")}
    needs = {name: set() for name in modules}
    for name, path in modules.items():
        for node in (each for each in ast.parse(path.read_text()).body if isinstance(each, ast.ImportFrom)):
            needs[name] |= modules.keys() & {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(modules)


def test_no_class_name_means_two_things():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, times in names.items() if times > 1] == []


def test_what_runs_in_the_jobs_interpreter_needs_only_the_standard_library(work):
    code = "import sys, forgelaunch.template.server; print('asyncio' in sys.modules)"
    assert work.spawn(sys.executable, "-S", "-c", code, cwd=ROOT).ends(0).out == "False\n"


def test_the_launcher_and_the_node_never_import_torch(work):
    ours = [path for path in PACKAGE.glob("*/*.py") if path.parent.name not in ("template", "worker", "dist")]
    modules = ", ".join(f"forgelaunch.{path.parent.name}.{path.stem}" for path in ours)
    assert (
        work.spawn(sys.executable, "-c", f"import sys, {modules}; print('torch' in sys.modules)").ends(0).out
        == "False\n"
    )

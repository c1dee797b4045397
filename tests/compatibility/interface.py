"""Prints what programs can rely on, as JSON. It runs under every release, so it uses only what all of them have."""

import inspect
import json

import typer

import forgelaunch.dist
from forgelaunch.cli.app import app
from forgelaunch.settings.schema import OPTIONS


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for option in (each for each in command.params if each.param_type_name == "option"):
            yield from (f"{name} {flag}" + " VALUE" * (not option.is_flag) for flag in option.opts)


def functions():
    for name in forgelaunch.dist.__all__:
        offered = getattr(forgelaunch.dist, name)
        if not inspect.isclass(offered):
            yield name, offered
            continue
        public = (each for each in vars(offered) if each in ("__init__", "__enter__") or not each.startswith("_"))
        yield from ((f"{name}.{each}", getattr(offered, each)) for each in public)
        yield name, None


def parameters(function):
    found = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    return [
        str(each.replace(annotation=each.empty)) + " (by name)" * (each.kind == each.KEYWORD_ONLY) for each in found
    ]


if __name__ == "__main__":
    words = {"flags": flags(), "settings": OPTIONS}
    library = {name: parameters(function) for name, function in functions()}
    print(json.dumps({key: sorted(each) for key, each in words.items()} | {"library": library}, indent=1))

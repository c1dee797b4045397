"""Typer options made from the table of settings."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import typer
from typer.core import TyperCommand

from forgelaunch.settings.kinds import SWITCH
from forgelaunch.settings.schema import OPTIONS, Settings, flag

Command = TypeVar("Command", bound=Callable[..., None])
_COMMON = (
    *("nproc_per_node", "hostfile", "nnodes", "env", "backend", "max_restarts", "hang_timeout", "keep_warm"),
    *("debug_rank", "name", "detach", "dry_run", "help_all"),
)
_SHOWS_ALL = "forgelaunch.shows_all_help"


class Grouped(TyperCommand):
    """A command whose help lists the options under their groups' headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or "Options", []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=24)


class Brief(Grouped):
    """A command whose --help has only the flags that most people use. --help-all has them all."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if ctx.meta.get(_SHOWS_ALL):
            super().format_options(ctx, formatter)
            return
        records = {each.name: each.get_help_record(ctx) for each in self.get_params(ctx)}
        with formatter.section("Common options"):
            formatter.write_dl([records[name] for name in _COMMON], col_max=24)


def show_all_help(context: typer.Context, asked: bool) -> None:
    if asked:
        context.meta[_SHOWS_ALL] = True
        typer.echo(context.get_help())
        raise typer.Exit


def with_settings(names: Iterable[str], *, hidden: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` an option for each of these settings. They arrive as text."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [_parameter(name, name in hidden) for name in names]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return command

    return decorate


def _parameter(name: str, hidden: bool) -> inspect.Parameter:
    option, default = OPTIONS[name], getattr(Settings, name, None)
    switch = option.kind is SWITCH
    annotation: Any = bool | None if switch else list[str] | None if option.kind.many or option.table else str | None
    words = list(option.kind.choices)
    shown = f"{default:g}" if isinstance(default, float) else "yes" if switch else default
    spelling = f"{flag(name)}/{flag('no_' + name)}" if switch and default else flag(name)
    declared = typer.Option(
        None,
        *filter(None, (spelling, option.short)),
        help=option.help
        + (f" One of {', '.join(words)}." if words else "")
        + (f" Default: {shown}." if default else ""),
        metavar=None if switch else "WORD" if words else option.kind.metavar,
        rich_help_panel=option.group,
        show_default=False,
        hidden=hidden,
        autocompletion=(lambda: words) if words else None,
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=declared, annotation=annotation)

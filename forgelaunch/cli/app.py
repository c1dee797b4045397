"""The commands' signatures and their help. Their work is imported only when it is needed, so that --help is quick."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from forgelaunch import __version__
from forgelaunch.settings import schema
from forgelaunch.settings.kinds import SWITCH
from forgelaunch.settings.schema import OPTIONS, Settings, flag

Command = TypeVar("Command", bound=Callable[..., None])
_COMMON = (
    *("nproc_per_node", "hostfile", "nnodes", "env", "backend", "max_restarts", "hang_timeout", "keep_warm"),
    *("debug_rank", "name", "detach", "dry_run", "help_all"),
)
_SHOWS_ALL = "forgelaunch.shows_all_help"

PROBE_SETTINGS = [
    name
    for name, option in OPTIONS.items()
    if option.group in (schema.HOSTS, schema.HEALTH, schema.ENVIRONMENT, schema.RENDEZVOUS)
    or name in ("run_dir", "report")
    if name not in ("no_health", "avoid_bad_hosts")
]
Config = Annotated[str | None, typer.Option("--config", metavar="FILE", help="Read this settings file too.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and contact no host.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Run = Annotated[
    str | None,
    typer.Argument(
        help="A run's name, folder, SLURM job id or id. The first or last 4 characters of an id are enough.",
        show_default="the newest live run, else the latest",
    ),
]

app = typer.Typer(
    help="Start distributed PyTorch jobs sooner than torchrun, or learn in seconds what is at fault.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # drawing help with rich would take as long as all the rest
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


def _show_version(asked: bool) -> None:
    if asked:
        print(f"forgelaunch {__version__}")
        raise typer.Exit


def _print_completion(shell: str | None) -> None:
    """torchrun's flag, for our own command."""
    if shell not in (None, "bash", "zsh", "fish"):
        raise typer.BadParameter("choose bash, zsh or fish")
    if shell:
        os.environ["_FORGELAUNCH_COMPLETE"] = f"source_{shell}"
        app([], prog_name="forgelaunch")


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command(cls=Brief, options_metavar="[OPTIONS] SCRIPT [ARGS]...")
@with_settings(OPTIONS)
def run(
    context: typer.Context,
    config: Config = None,
    dry_run: DryRun = False,
    help_all: Annotated[
        bool, typer.Option("--help-all", help="Show every option.", callback=show_all_help, is_eager=True)
    ] = False,
    shell: Annotated[str | None, typer.Option("--print-completion", callback=_print_completion, hidden=True)] = None,
    **flags: Any,
) -> None:
    """Run a script on every worker, after a health check.

    \b
    Examples:
      forgelaunch run train.py --lr 0.1
      forgelaunch run --hostfile hostfile --max-restarts 3 train.py
      forgelaunch run --detach --name night --hang-timeout 20m train.py

    Options go before the script, and the script's own arguments after it. All of torchrun's flags work. S is a number
    of seconds, or a time such as 10m, 2h or 1d.
    """
    from forgelaunch.cli import run as command

    raise typer.Exit(command.run(flags, config, context.obj, dry_run=dry_run))


@app.command(cls=Grouped)
@with_settings(PROBE_SETTINGS)
def probe(
    config: Config = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="S", help="Answer within this many seconds. Default: 120, or 600 on GPUs.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check hosts and links only, without torch.")] = False,
    write_hostfile: Annotated[str | None, typer.Option(metavar="FILE", help="Write the healthy hosts here.")] = None,
    as_json: Json = False,
    dry_run: DryRun = False,
    **flags: Any,
) -> None:
    """Check the hosts, their links and an all-reduce.

    It runs none of your code, and exits with 0 if all is healthy, or with 69.
    """
    from forgelaunch.cli import run as command

    raise typer.Exit(
        command.probe(flags, config, timeout, write_hostfile, quick=quick, as_json=as_json, dry_run=dry_run)
    )


@app.command()
def status(
    run: Run = None,
    stacks: Annotated[bool, typer.Option("--stacks", help="Show where each rank is.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until it ends.")] = False,
    recent: Annotated[bool, typer.Option("--list", help="List the recent runs, or those that RUN fits.")] = False,
    live: Annotated[bool, typer.Option("--live", help="List only the live runs.")] = False,
    stalled_after: Annotated[str, typer.Option(metavar="S", help="A wait this long is a stall.")] = "10",
    as_json: Json = False,
) -> None:
    """Show a live or ended run.

    It exits with 0 while the run goes on, with 124 if it is stalled, with 69 if its launcher is gone, and with the
    run's own status once that has ended.
    """
    from forgelaunch.cli import status as command

    if recent or live:
        raise typer.Exit(command.list_runs(run, stalled_after, as_json=as_json, only_live=live, watch=watch))
    raise typer.Exit(command.show(run, stalled_after, stacks=stacks, as_json=as_json, watch=watch))


@app.command()
def logs(
    run: Run = None,
    rank: Annotated[str, typer.Option(metavar="N|all", help="Show this rank's, or every rank's.")] = "0",
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, help="Begin at each rank's last N lines.")] = None,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="From 0.", show_default="the last")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep showing it until the run ends.")] = False,
    timestamps: Annotated[bool, typer.Option("--timestamps", "-t", help="Put each line's time before it.")] = False,
) -> None:
    """Show what a rank has printed."""
    from forgelaunch.cli import logs as command

    command.show(run, rank, attempt, tail, follow=follow, timestamps=timestamps)


@app.command()
def stop(
    run: Run = None,
    signal: Annotated[
        str, typer.Option(metavar="NAME", help="USR1 and USR2 are only passed on to the ranks.")
    ] = "TERM",
    every: Annotated[bool, typer.Option("--all", help="Stop every live run, or all that RUN fits.")] = False,
) -> None:
    """Stop a run, and wait until it has ended."""
    from forgelaunch.cli import stop as command

    raise typer.Exit((command.stop_all if every else command.stop)(run, signal))


@app.command()
def wait(run: Run = None) -> None:
    """Wait until a run has ended, and exit with its status."""
    from forgelaunch.cli import stop as command

    raise typer.Exit(command.wait(run))


@app.command()
def report(
    run: Run = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", show_default="forgelaunch-RUN_ID.html")
    ] = None,
) -> None:
    """Write one HTML file about a live or ended run, to open or to send."""
    from forgelaunch.cli import page

    page.write(run, output)


@app.command()
def explain(
    log: Annotated[list[str] | None, typer.Argument(help="Files, a --log-dir, or - for standard input.")] = None,
    as_json: Json = False,
) -> None:
    """Find the first cause in the output of a job that torchrun ran."""
    from forgelaunch.cli import explain as command

    command.explain(log or [], as_json=as_json)


@app.command(options_metavar="COMMAND [ARGS]...", no_args_is_help=True)
def wrap() -> None:
    """Run a command so that each torchrun that it calls is `forgelaunch run`.

    Give settings as FORGELAUNCH_ variables, or in forgelaunch.toml.
    """


@app.command()
@with_settings(["history_dir"])
def hosts(config: Config = None, as_json: Json = False, **flags: Any) -> None:
    """Show which hosts have failed in earlier runs."""
    from forgelaunch.cli import listings

    listings.show_hosts(flags, config, as_json=as_json)


@app.command()
@with_settings(OPTIONS, hidden=OPTIONS)
def config(config: Config = None, as_json: Json = False, **flags: Any) -> None:
    """Show each setting, and where its value came from.

    It takes the flags of `run`.
    """
    from forgelaunch.cli import listings

    listings.show_config(flags, config, as_json=as_json)


@app.command()
def warm(stop: Annotated[bool, typer.Option("--stop", help="End them all.")] = False) -> None:
    """List what --keep-warm has kept, here and on the hosts of earlier launches.

    Each is a template: a process that has made a script's imports, and from which later launches fork their workers.
    """
    from forgelaunch.cli import listings

    raise typer.Exit(listings.show_warm(stop=stop))

"""Settings in layers: defaults < site file < user file < project file < environment < flags."""

import difflib
import os
import re
import shlex
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forgelaunch.errors import BadInput
from forgelaunch.files import user_folder
from forgelaunch.settings.kinds import COMMAND, PROGRAM, PROGRAMS, SECONDS_OR_ZERO, URL, Kind
from forgelaunch.settings.schema import OPTIONS, Origin, Settings, flag
from forgelaunch.text import MASK, decode_file, listed, masked, parse_toml
from forgelaunch.waiting import call_within

FILE_NAME = "forgelaunch.toml"
SITE_FILE = Path("/etc/forgelaunch") / FILE_NAME
MAX_FILE_BYTES = 1 << 20
_TORCHRUN_VARIABLES = {"python": "PYTHON_EXEC", "shutdown_timeout": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"}
_HOME_S = 10.0
_TORCHRUNS_JOIN_S = 900.0
_RIVALS = {"hosts": "hostfile", "hostfile": "hosts"}
_MOST_PARTS = 100
_KEY_PART = r"""[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*"""
_DEEP_KEY = re.compile(rf"(?:^[ \t]*\[{{0,2}}|[{{,])(?:{_KEY_PART}\.){{{_MOST_PARTS}}}", re.M)

_VARIABLE_LINE = re.compile(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*([^\0]*)")


@dataclass(frozen=True)
class Value:
    """One layer's word on one setting, or on one key of a table such as `env.NCCL_DEBUG`."""

    name: str
    value: Any
    origin: Origin


@dataclass(frozen=True)
class Resolved:
    settings: Settings
    origins: dict[str, Origin]
    """Where each setting that is not a default came from."""
    notes: tuple[str, ...] = ()
    """What the user should know of the files that were read, or could not be."""

    def with_defaults(self, values: Mapping[str, Any], origin: Origin) -> "Resolved":
        """`values` beat the settings files, but no flag or variable. Those for `env` are taken one by one."""

        def is_open(name: str) -> bool:
            return name not in self.origins or self.from_file(name)

        taken = {name: value for name, value in values.items() if name != "env" and is_open(name)}
        variables = {name: value for name, value in values.get("env", {}).items() if is_open(f"env.{name}")}
        origins = dict.fromkeys([*taken, *(f"env.{name}" for name in variables)], origin)
        settings = replace(self.settings, **taken, env=self.settings.env | variables)
        if "join_timeout" not in self.origins:
            settings = replace(settings, join_timeout=_default_join_timeout(settings))
        return replace(self, settings=settings, origins=self.origins | origins)

    def from_file(self, name: str) -> bool:
        return name in self.origins and self.origins[name].is_file


def resolve(flags: Mapping[str, Any], config: str | None, environ: Mapping[str, str]) -> Resolved:
    files, unread = _files(config, environ)
    notes = [f"The file system of {path} does not answer, so any settings there are not used." for path in unread]
    notes += _misspelt_variables(environ)
    layers = [_from_deepspeed(path, environ, notes) for path in deepspeed_env_paths(environ, with_home=not unread)]
    layers += [list(parse_file(_read(path), path)) for path in files]
    layers += [list(_from_environment(environ)), list(_from_flags(flags))]
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    for layer in layers:
        given = {each.name: each.origin for each in layer}
        if _RIVALS.keys() <= given.keys():
            raise BadInput(f"both hostfile ({given['hostfile']}) and hosts ({given['hosts']}) are given; choose one")
        for each in layer:
            _apply(each, values, origins)
    _apply_rendezvous_options(values, origins)
    values.setdefault("join_timeout", _default_join_timeout(Settings(**values)))
    return Resolved(Settings(**values), origins, tuple(notes))


def parse_file(text: str, path: Path) -> Iterator[Value]:
    # The parser's time and memory grow with the square of a key's parts.
    if deep := _DEEP_KEY.search(text):
        raise BadInput(
            f"{path}:{text.count(chr(10), 0, deep.end()) + 1}: a key has more than {_MOST_PARTS} dotted parts"
        )
    try:
        document = parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    origin = Origin(str(path), is_file=True)
    for key, value in document.items():
        name = key.replace("-", "_")
        if name not in OPTIONS:
            inner = next(iter(value), name) if isinstance(value, dict) else name
            nearest = difflib.get_close_matches(name[:80].lower(), OPTIONS, 1, cutoff=0)[0]
            hint = f"{inner!r} belongs at the top level" if inner in OPTIONS else f"did you mean {nearest!r}?"
            raise BadInput(f"{path}: unknown key {key[:80]!r}; {hint}")
        if name != key and name in document:
            raise BadInput(f"{path}: {key} and {name} are the same key")
        option, where = OPTIONS[name], f"{path}: {key}"
        if option.table:
            if not isinstance(value, dict):
                raise BadInput(f"{where} must be a table, written [{key}]")
            for entry, item in value.items():
                _check_entry(name, entry, where)
                yield Value(f"{name}.{entry}", _typed(option.kind, item, f"{where}.{entry}", path), origin)
        elif option.kind.many:
            items = value if isinstance(value, list) else [value]
            yield Value(name, tuple(_typed(option.kind, item, where, path) for item in items), origin)
        else:
            yield Value(name, _typed(option.kind, value, where, path), origin)


def convert(kind: Kind, value: object, where: str, base: Path | None = None) -> Any:
    try:
        result = kind.convert(value)
    except (ValueError, OverflowError):
        raise BadInput(f"{where} must be {kind.expects}" + f", not {_quoted(value)}" * (kind is not URL)) from None
    return os.path.abspath(os.path.join(base or "", os.path.expanduser(result))) if kind.is_path else result


def describe(resolved: Resolved) -> dict[str, dict[str, Any]]:
    """Each setting with its value and origin, fit to be shown."""
    shown: dict[str, dict[str, Any]] = {}
    for name, value in vars(resolved.settings).items():
        entries = {f"{name}.{key}": masked(key, item) for key, item in value.items()} if OPTIONS[name].table else {}
        if value and OPTIONS[name].kind in (COMMAND, PROGRAM, PROGRAMS):
            value = masked("", value) if isinstance(value, str) else tuple(masked("", each) for each in value)
        for key, item in (entries or {name: MASK if value and OPTIONS[name].kind is URL else value}).items():
            shown[key] = {"value": item, "source": str(resolved.origins.get(key, "default"))}
    return shown


def shown(value: object) -> str:
    """A setting's value, as a flag would give it."""
    match value:
        case bool():
            return str(value).lower()
        case float():
            return f"{value:g}"
        case (int(least), int(most)):
            return f"{least}:{most}"
        case tuple():
            return ", ".join(value) or "-"
    return "-" if value in (None, {}) else str(value)


def _apply(each: Value, values: dict[str, Any], origins: dict[str, Origin]) -> None:
    name, _, key = each.name.partition(".")
    origin = each.origin
    if key:
        values.setdefault(name, {})[key] = each.value
    elif OPTIONS[name].kind.many and name in values:
        if OPTIONS[name].kind.is_command_line:  # where the last word wins
            values[name] += each.value
        else:
            values[name] = tuple(dict.fromkeys(each.value + values[name]))
        origin = replace(origin, name=f"{origin}, {origins[name]}")
    else:
        values[name] = each.value
    origins[each.name] = origin
    if name in _RIVALS:
        values.pop(_RIVALS[name], None)
        origins.pop(_RIVALS[name], None)


def _apply_rendezvous_options(values: dict[str, Any], origins: dict[str, Origin]) -> None:
    """torchrun's users give their time-outs in --rdzv-conf."""
    given = Settings(rdzv_conf=values.get("rdzv_conf"))
    for key in ("last_call_timeout", "join_timeout", "timeout"):
        if text := given.rendezvous_option(key):
            seconds = convert(SECONDS_OR_ZERO, text, f"{key} in {origins['rdzv_conf']}")
            bounds_join = key == "join_timeout" or (key == "timeout" and values.get("rdzv_backend") != "c10d")
            if bounds_join and "join_timeout" not in values:
                values["join_timeout"], origins["join_timeout"] = seconds, origins["rdzv_conf"]


def _default_join_timeout(given: Settings) -> float:
    """A node that somebody else starts, or that runs in an image, may first have to be provisioned or to pull it."""
    starts_itself = given.says_where_to_meet() or (given.nnodes and given.rdzv_backend != "static")
    if (starts_itself and not (given.hosts or given.hostfile)) or given.node_prefix or given.srun_arg:
        return _TORCHRUNS_JOIN_S
    return Settings.join_timeout


def _files(config: str | None, environ: Mapping[str, str]) -> tuple[list[Path], tuple[str, ...]]:
    """The settings files, and those that could not be looked for."""
    user = user_folder("CONFIG", environ) / FILE_NAME
    usual, unread = [SITE_FILE, user, Path(FILE_NAME)], []
    try:
        call_within(lambda: os.path.exists(user), _HOME_S)
    except TimeoutError:  # the job itself may not need the home folder
        usual.remove(user)
        unread.append(str(user))
    found = [path for path in usual if os.path.exists(path)]
    named = environ.get("FORGELAUNCH_CONFIG") or None if config is None else config
    if named is not None:
        found.append(Path(named))
    return [path.absolute() for path in found], tuple(unread)


def _from_deepspeed(path: Path, environ: Mapping[str, str], notes: list[str]) -> list[Value]:
    """torchrun would not read the file, so nothing that is wrong with it may stop the job."""
    try:
        if not call_within(lambda: os.path.isfile(path), _HOME_S):
            return []
        found = parse_deepspeed_env(_read(path), environ)
    except (BadInput, OSError) as error:
        notes.append(f"{path} is not used: {str(error) or 'its file system does not answer'}.")
        return []
    if "ACCELERATE_CONFIG_DS_FIELDS" in found.variables:
        notes.append(f"{path} is not used: it holds the whole environment of an earlier `accelerate launch`.")
        return []
    if found.variables:
        notes.append(f"Setting {listed(found.variables)} for the workers, from {path}.")
    if found.bad_lines:
        notes.append(f"{path}: ignoring what is not NAME=VALUE, at line {listed(map(str, found.bad_lines))}.")
    return [Value(f"env.{name}", value, Origin(str(path), is_file=True)) for name, value in found.variables.items()]


def _read(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the settings file {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"the settings file {path} is larger than 1 MiB")
    return decode_file(data)


def _from_environment(environ: Mapping[str, str]) -> Iterator[Value]:
    for name, option in OPTIONS.items():
        variables = [_TORCHRUN_VARIABLES.get(name, ""), f"PET_{name.upper()}" if option.torchrun else ""]
        for variable in [*variables, f"FORGELAUNCH_{name.upper()}"]:
            text = environ.get(variable)
            if not text or option.table:
                continue
            converted = tuple(convert(option.kind, item, variable) for item in _items(option.kind, text, variable))
            yield Value(name, converted if option.kind.many else converted[0], Origin(f"${variable}"))


def _misspelt_variables(environ: Mapping[str, str]) -> Iterator[str]:
    """Not every variable with our prefix is a setting, so only those that nearly are one get a note."""
    for variable in environ:
        name = variable.removeprefix("FORGELAUNCH_").lower()
        if variable.startswith("FORGELAUNCH_") and name not in OPTIONS:
            for close in difflib.get_close_matches(name[:80], OPTIONS, 1, cutoff=0.85):
                yield f"{variable} is no setting. Did you mean FORGELAUNCH_{close.upper()}?"


def _items(kind: Kind, text: str, variable: str) -> list[str]:
    if kind is PROGRAMS:  # a command may hold commas
        return [text]
    if kind.is_command_line:
        return shlex.split(convert(COMMAND, text, variable))
    return list(filter(None, text.split(":" if kind.is_path else ","))) if kind.many else [text]


def _from_flags(flags: Mapping[str, Any]) -> Iterator[Value]:
    for name, given in flags.items():
        option = OPTIONS[name]
        if given is None or given == []:
            continue
        if option.table:
            for pair in given:
                key, equals, item = pair.partition("=")
                _check_entry(name, key, flag(name))
                if not equals:
                    raise BadInput(f"{flag(name)} takes NAME=VALUE, and {key!r} has no value")
                yield Value(f"{name}.{key}", item, Origin(flag(name)))
        elif option.kind.many:
            yield Value(name, tuple(convert(option.kind, item, flag(name)) for item in given), Origin(flag(name)))
        else:
            yield Value(name, convert(option.kind, given, flag(name)), Origin(flag(name)))


def _typed(kind: Kind, value: object, where: str, path: Path) -> Any:
    if type(value) not in (str, *kind.types):  # a number may stand in quotes
        raise BadInput(f"{where} must be {kind.expects}, not {_quoted(value)}")
    return convert(kind, value, where, path.parent)


def _check_entry(table: str, key: str, where: str) -> None:
    if not key or (table == "env" and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key)):
        raise BadInput(f"{where}: {key[:80]!r} is not a valid name")
    if key in OPTIONS:
        raise BadInput(f"{where}: {key!r} is a setting, and belongs above the first [table]")


def _quoted(value: object) -> str:
    return "a list" if isinstance(value, list) else "a table" if isinstance(value, dict) else repr(value)[:80]


@dataclass(frozen=True)
class DeepspeedEnv:
    variables: dict[str, str]
    bad_lines: tuple[int, ...]


def deepspeed_env_paths(environ: Mapping[str, str], *, with_home: bool) -> list[Path]:
    """Where DeepSpeed looks. The last one wins."""
    name = environ.get("DS_ENV_FILE") or ".deepspeed_env"
    folders = [os.path.expanduser("~"), "."] if with_home else ["."]
    return list(dict.fromkeys(Path(folder, name).absolute() for folder in folders))


def parse_deepspeed_env(text: str, environ: Mapping[str, str]) -> DeepspeedEnv:
    """DeepSpeed gives each line to a shell, so people write quotes and `$NAME` there."""
    variables: dict[str, str] = {}
    bad_lines = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if found := _VARIABLE_LINE.fullmatch(line):
            variables[found[1]] = _expanded(found[2], {**environ, **variables})
        elif line and not line.startswith("#"):
            bad_lines.append(number)
    return DeepspeedEnv(variables, tuple(bad_lines))


def _expanded(text: str, known: Mapping[str, str]) -> str:
    text = text if text.endswith(("'", '"')) else re.sub(r"\s+#.*", "", text)
    quote = text[0] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else ""
    text = text[1:-1] if quote else text
    return text if quote == "'" else string.Template(text.replace("$$", "$$$$")).safe_substitute(known)

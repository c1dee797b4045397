import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from torch.distributed.run import get_args_parser

from forgelaunch.cli import arguments
from forgelaunch.errors import BadInput
from forgelaunch.settings import layers
from forgelaunch.settings.schema import OPTIONS, Settings

SAMPLES = {"nnodes": "2", "rdzv_conf": "a=b", "signals_to_handle": "SIGTERM", "max_restarts": "2"}
ONLY_PRINT = ("help", "print_completion")  # no settings; tests/run/test_start.py has them
TORCHRUN_FLAGS = [each for each in get_args_parser()._actions if each.option_strings and each.dest not in ONLY_PRINT]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(layers, "SITE_FILE", tmp_path / "site.toml")


@pytest.mark.core
@pytest.mark.parametrize("action", TORCHRUN_FLAGS, ids=lambda action: action.dest)
def test_every_torchrun_flag_is_taken_in_every_spelling(action):
    value = [] if action.nargs == 0 else [next(iter(action.choices or ()), SAMPLES.get(action.dest, "1"))]
    expected = layers.resolve({}, None, {f"PET_{action.dest.upper()}": "".join(value) or "1"})
    assert action.dest in expected.origins
    for spelling in action.option_strings:
        for words in ([spelling, *value], ["=".join([spelling, *value])]):
            line = arguments.split([*words, "train.py", spelling])
            assert (line.understood, line.rest) == (True, ["train.py", spelling])
            assert layers.resolve(line.flags, None, {}).settings == expected.settings


def test_abbreviations_and_a_module_flag_that_is_not_last():
    line = arguments.split(["-m", "--nproc=2", "--stand", "pkg.mod", "-m"])
    assert (line.flags, line.rest) == ({"module": True, "nproc_per_node": "2", "standalone": True}, ["pkg.mod", "-m"])


def test_each_layer_beats_the_one_before(tmp_path):
    keys = ["join_timeout", "init_timeout", "health_timeout", "hang_timeout", "link_timeout"]
    user = tmp_path / ".config/forgelaunch/forgelaunch.toml"
    user.parent.mkdir(parents=True)
    for number, path in enumerate([layers.SITE_FILE, user, tmp_path / "forgelaunch.toml"], 1):
        lines = [f"{key} = {number}" for key in keys[number - 1 :]]
        path.write_text("\n".join([*lines, f'library-path = ["/{number}"]', "[env]", f"K{number} = {number}"]))
    environ = {"FORGELAUNCH_HANG_TIMEOUT": "4", "FORGELAUNCH_LINK_TIMEOUT": "4"}
    found = layers.resolve({"link_timeout": "5"}, None, environ)
    assert [getattr(found.settings, key) for key in keys] == [1, 2, 3, 4, 5]
    assert [str(found.origins[key]) for key in keys[1:]] == [
        str(user),
        f"{tmp_path}/forgelaunch.toml",
        "$FORGELAUNCH_HANG_TIMEOUT",
        "--link-timeout",
    ]
    assert (found.settings.library_path, found.settings.env) == (("/3", "/2", "/1"), {"K1": "1", "K2": "2", "K3": "3"})


def test_hosts_on_the_command_line_replace_a_host_file_in_the_settings():
    Path("forgelaunch.toml").write_text('hostfile = "many"')
    settings = layers.resolve({"hosts": "a"}, None, {}).settings
    assert (settings.hosts, settings.hostfile) == ("a", None)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_load(path):
    assert layers.resolve({}, str(path), {}).settings != Settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("helth_timeout = 3", "unknown key 'helth_timeout'; did you mean 'health_timeout'"),
        ('health_timeout = "3 weeks"', "health_timeout must be a number"),
        ("max_restarts = true", "max_restarts must be a whole number"),
        ('backend = "mpi"', "one of auto, nccl, gloo"),
        ("preload = [1]", "preload must be"),
        ("env = 1", "must be a table"),
        ("[env]\nspares = 1", "belongs above"),
        ("[run]\nspares = 1", "'spares' belongs at the top level"),
        ("spares = ", "not valid TOML"),
    ],
)
def test_mistakes_name_the_file_and_the_key(text, message):
    Path("forgelaunch.toml").write_text(text)
    with pytest.raises(BadInput, match=f"forgelaunch.toml.*{message}"):
        layers.resolve({}, None, {})


values = st.recursive(st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3).map(json.dumps)
tables = st.tuples(st.text(), values).map(lambda pair: f"{{{json.dumps(pair[0])} = {pair[1]}}}")


@given(st.text() | st.tuples(st.sampled_from(list(OPTIONS)), values | tables).map(" = ".join))
def test_any_file_gives_known_settings_or_is_refused(text):
    with contextlib.suppress(BadInput):
        assert all(each.name.partition(".")[0] in OPTIONS for each in layers.parse_file(text, Path("/f.toml")))


@pytest.mark.parametrize(
    "command",
    ["df -h | grep tmp", "nhc > log", "a && b", "a 2>&1", "a >/dev/null", "a 2>log", "a; b", "a &> log", "a |b"],
)
def test_a_command_that_needs_a_shell_is_refused_before_it_counts_against_a_host(command):
    with pytest.raises(BadInput, match="sh -c"):
        layers.convert(OPTIONS["check"].kind, command, "--check")


@pytest.mark.parametrize(
    "command", ["sh -c 'a | b'", 'sh -c "a \\" > b"', r"find . -exec a {} \;", "grep '|' a", "a --b=c|d"]
)
def test_a_quoted_operator_is_an_argument(command):
    assert layers.convert(OPTIONS["check"].kind, command, "--check") == command


def test_the_config_command_shows_values_and_origins(work):
    work.write("forgelaunch.toml", 'spares = 2\n[env]\nWANDB_API_KEY = "hunter2"')
    shown = json.loads(work.forgelaunch("config", "--json", "--nproc_per_node", "3").ends(0).out)
    assert shown["spares"] == {"value": 2, "source": f"{work.path}/forgelaunch.toml"}
    assert (shown["nproc_per_node"]["source"], shown["health_timeout"]) == (
        "--nproc-per-node",
        {"value": 10, "source": "default"},
    )
    assert ["env.WANDB_API_KEY", "***"] in [
        line.split()[:2] for line in work.forgelaunch("config").ends(0).out.splitlines()
    ]


@pytest.mark.parametrize("text", ["{}a = 1", "x = 1\n[{}a]", "x = {{ y = 1, {}a = 1 }}"])
@pytest.mark.parametrize("part", ["a.", '"a" . '])
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(tmp_path, text, part):
    with pytest.raises(BadInput, match="a key has more than 100 dotted parts"):
        list(layers.parse_file(text.format(part * 100_000), tmp_path))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("10m", 600), ("10 min", 600), ("1.5h", 5400), ("1h30m", 5400), ("1d", 86400)],
)
def test_seconds_may_be_written_with_a_unit_in_a_flag_a_variable_or_a_file(tmp_path, text, seconds):
    (tmp_path / "forgelaunch.toml").write_text(f'join_timeout = "{text}"')
    found = layers.resolve({"hang_timeout": text}, None, {"FORGELAUNCH_KEEP_WARM": text}).settings
    assert (found.hang_timeout, found.keep_warm, found.join_timeout) == (seconds,) * 3


@pytest.mark.parametrize("text", ["m", "10x", "10ms", "-1m", "1h30", "0m", "nan", "99999999d"])
def test_what_is_no_time_is_refused_with_an_example(text):
    with pytest.raises(BadInput, match=r"--health-timeout must be .* such as 10m"):
        layers.resolve({"health_timeout": text}, None, {})


def test_a_number_in_a_file_may_stand_in_quotes(tmp_path):
    (tmp_path / "forgelaunch.toml").write_text('max_restarts = "3"\nmin_bandwidth = "1.5"')
    found = layers.resolve({}, None, {}).settings
    assert (found.max_restarts, found.min_bandwidth) == (3, 1.5)


def test_a_misspelt_variable_gets_a_note_and_our_other_variables_do_not():
    others = {f"FORGELAUNCH_{name}": "1" for name in ("RUN_ID", "TOKEN", "WATCH", "WRAP")}
    (note,) = layers.resolve({}, None, others | {"FORGELAUNCH_HANG_TIMOUT": "3"}).notes
    assert note.endswith("Did you mean FORGELAUNCH_HANG_TIMEOUT?")

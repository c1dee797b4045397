import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.errors import BadInput
from forgelaunch.settings import hostfile
from forgelaunch.settings.hostfile import Host
from forgelaunch.text import decode_file


def read(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data if isinstance(data, bytes) else data.encode())
    return hostfile.read(str(tmp_path / "hosts"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("b slots=8\na slots=4", [Host("b", 8), Host("a", 4)]),
        ("a SLOTS = 2 max_slots=4\n\tb\tMax-Slots=3 # why\n\n# c\n", [Host("a", 2), Host("b", 3)]),
        ("me@a:8\nb", [Host("a", 8, "me"), Host("b")]),
        ("a\na\nb\nA", [Host("a", 3), Host("b", 1)]),
        ("a slots=2\na:2", [Host("a", 2)]),
        ("g[08-10] slots=2", [Host("g08", 2), Host("g09", 2), Host("g10", 2)]),
        (
            "10.0.0.1:4\nfd00::1\n[fd00::2]:8\n::3 slots=2",
            [Host("10.0.0.1", 4), Host("fd00::1"), Host("fd00::2", 8), Host("::3", 2)],
        ),
        ("my_alias.example-1", [Host("my_alias.example-1")]),
    ],
)
def test_the_formats_that_people_have(tmp_path, text, expected):
    assert list(read(tmp_path, text).hosts) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editors_encoding(tmp_path, encoding, newline):
    text = newline.join(["a slots=2 # Zoë's", "b"])
    assert read(tmp_path, text.encode(encoding)).hosts == (Host("a", 2), Host("b"))
    for whole in (text, "a\n", "# ±±§§ €", "", '# — “x” €\ndir = "/home/José"\n' + "#" * 60):
        assert decode_file(whole.encode(encoding)) == whole.replace(newline, "\n")


def test_a_further_key_is_ignored_with_a_note(tmp_path):
    found = read(tmp_path, "a slots=2 cpu=4\nb slots=2 cpu=4")
    assert (len(found.hosts), found.notes) == (2, (f"{tmp_path}/hosts:1: ignoring the key 'cpu'",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb lots=8", r"hosts:2: unknown key 'lots'"),
        ("a slots=2\n\na slots=4", r"hosts:3: .* at .*hosts:1"),
        ("a\na slots=4", r"hosts:2"),
        ("-oProxyCommand=x", r"hosts:1: .*option"),
        ("-l@a", r"hosts:1"),
        ("a;reboot", r"hosts:1"),
        ("a slots=0", r"hosts:1: .*from 1"),
        ("a slots=", r"hosts:1"),
        ("a 8", r"hosts:1: cannot read '8'"),
        ("a slots=4 max_slots=2", r"hosts:1"),
        ("a[1-60000]\nb[1-60000]", r"hosts:2: more than 100,000"),
        ("a[1-99999999999]", r"hosts:1: more than 100,000"),
        ("# nothing\n\n", r"names no hosts"),
    ],
)
def test_mistakes_are_named_with_their_line(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)


def test_an_endless_file_is_refused():
    with pytest.raises(BadInput, match="larger than"):
        hostfile.read("/dev/zero")


pieces = st.sampled_from(["a", "b", " ", "\n", "slots", "=", "2", ":", "@", "[", "]", "-", ",", "#", "::", "\x0b", "%"])


@given(st.binary() | st.lists(pieces).map(lambda each: "".join(each).encode()))
def test_any_file_is_refused_or_survives_being_written_again(data):
    with contextlib.suppress(BadInput):
        hosts = hostfile.parse(decode_file(data), "hosts").hosts
        assert hosts
        for compact in (False, True):
            try:
                assert hostfile.parse(hostfile.render(hosts, compact=compact), "again").hosts == hosts
            except BadInput as error:
                pytest.fail(str(error))


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        ("n3,n1", None, [Host("n1", 4), Host("n3")]),
        (None, "n[1-2]", [Host("n3")]),
        ("n1@n2:0,2", None, [Host("n1", 4), Host("n2", 2, devices=(0, 2))]),
        (None, "n1:1@n2:0,1,2,3@n3:0", [Host("n1", 3, devices=(0, 2, 3)), Host("n3", skipped_devices=(0,))]),
        ("n[1-2]", "N2", [Host("n1", 4)]),
    ],
)
def test_include_and_exclude(include, exclude, expected):
    assert list(hostfile.select(hostfile.parse_flag("n[1-2]:4,n3").hosts, include, exclude)) == expected


@pytest.mark.parametrize(("include", "exclude"), [("n9", None), ("n1:4", None), (None, "n1")])
def test_a_selection_that_does_not_fit_is_refused(include, exclude):
    with pytest.raises(BadInput):
        hostfile.select([Host("n1", 4)], include, exclude)


def test_another_launchers_keys_and_a_count_like_a_port_bring_notes():
    found = hostfile.parse("a port=2222\nb:2222 ifhn=b-ib\nc:64\nd slots=22", "f")
    assert [(host.name, host.slots) for host in found.hosts] == [("a", None), ("b", 2222), ("c", 64), ("d", 22)]
    assert [note.split(";")[0] for note in found.notes] == [
        "f:1: ignoring the key 'port'",
        "f:2: ignoring the key 'ifhn'",
        "f:2: b:2222 means 2222 workers",
    ]
    with pytest.raises(BadInput, match="a port belongs in"):
        hostfile.parse("a:8022", "f")


def test_a_very_long_line_is_refused():
    with pytest.raises(BadInput, match="hosts:2: the line is longer than 1 MiB"):
        hostfile.parse("a\n" + "b," * (1 << 20), "hosts")

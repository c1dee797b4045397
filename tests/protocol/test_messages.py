import asyncio
import contextlib
import dataclasses
import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.protocol import orders, tcp
from forgelaunch.protocol.channel import MAX_MESSAGE_BYTES, MESSAGE_KINDS, Channel, ChannelClosed, Envelope, decode
from forgelaunch.protocol.codec import WireError
from forgelaunch.protocol.evidence import Frame, Snapshot, Stacks
from forgelaunch.protocol.handshake import Hello
from forgelaunch.protocol.local import Entry
from forgelaunch.protocol.tcp import Tokens
from forgelaunch.protocol.updates import Output, Snapshots
from forgelaunch.waiting import Tasks

anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@st.composite
def near_misses(draw):
    kind = draw(st.sampled_from(list(MESSAGE_KINDS.values())))
    body = {field.name: draw(anything) for field in dataclasses.fields(kind) if draw(st.integers(0, 4))}
    return json.dumps([kind.__name__, body]).encode()


@given(st.binary() | anything.map(lambda value: json.dumps(value).encode()) | near_misses())
def test_any_line_is_a_whole_message_or_an_error(line):
    with contextlib.suppress(WireError):
        envelope = decode(line)
        assert decode(envelope.encode()) == envelope


@pytest.mark.parametrize(
    "line",
    [
        b"[" * 100_000,
        b'["Stop",{"signal":true,"seconds":1}]',
        b'["Stop",{}]',
        b'["Release",{},"1",0]',
        b'["os.system",{}]',
        b'["Input",{"data":"*"}]',
    ],
    ids=range(6),
)
def test_malformed_messages_are_refused(line):
    with pytest.raises(WireError):
        decode(line)


def test_bytes_that_are_not_text_survive():
    for message in (
        orders.NodeConfig(host="a", folder="/", python="p", entry=Entry("script", "\udcff")),
        orders.Input(bytes(range(256))),
    ):
        assert decode(Envelope(message, 7, 0).encode()) == Envelope(message, 7, 0)


def test_the_first_words_keep_the_form_that_every_version_reads():
    line = b'["Hello",{"protocol":1,"version":"0.1.0","hostname":"a","slurm_name":""}]\n'
    assert Envelope(Hello(1, "0.1.0", "a")).encode() == line


def test_an_endless_message_closes_the_channel():
    async def flood():
        ours, theirs = socket.socketpair()
        sender = await Channel.over(theirs)
        sender.send_encoded(b"x" * (MAX_MESSAGE_BYTES + 2))
        with pytest.raises(ChannelClosed, match="over 16 MiB"):
            await (await Channel.over(ours)).receive()

    asyncio.run(flood())


@given(st.lists(st.binary() | st.sampled_from([b'["Release",{}]\n', b"Output 0 0 out 9\n"])), st.integers(-1, 10**6))
def test_output_arrives_as_it_was_sent_whatever_it_looks_like(pieces, rank):
    async def carry():
        sender, receiver = [await Channel.over(end) for end in socket.socketpair()]
        for message in sent:
            sender.send(message)
        received = [(await receiver.receive()).message for _ in sent]
        await asyncio.gather(sender.close(), receiver.close())
        return received

    sent = [*(Output(2, rank, "err", data) for data in pieces), orders.Release()]
    assert asyncio.run(carry()) == sent


def test_only_the_token_gets_in_and_a_crowd_of_strangers_does_not_keep_it_out(monkeypatch):
    monkeypatch.setattr(tcp, "MOST_STRANGERS", 8)

    async def meet():
        admitted = asyncio.Queue()
        listener = tcp.Listener("127.0.0.1", 0, Tokens("right"), admitted.put, Tasks(pytest.fail))
        place = ("127.0.0.1", listener.port)
        with contextlib.ExitStack() as crowd:
            for _ in range(40):
                crowd.enter_context(socket.create_connection(place))
            with pytest.raises(tcp.WrongToken):
                await tcp.dial([place], Tokens("wrong"))
            (await tcp.dial([place], Tokens("right"))).send(orders.Release())
            assert await (await admitted.get()).receive() == Envelope(orders.Release())
        assert admitted.empty()
        listener.close()

    asyncio.run(meet())


@pytest.mark.parametrize(
    ("leader", "follower", "outcome"),
    [
        (("home", "job"), ("home", "job"), "in"),
        (("home", "job", 0), ("other", "job", 0), "in"),
        (("home", "job", 99), ("other", "job", 0), "later"),
        (("home", "job", 0), ("other", "job", 99), "later"),
        (("home", "job"), ("other", "job", 0), "never"),
        (("home", "job", 0), ("other", "job"), "never"),
        (("home", "job", 0), ("other", "another job", 0), "another job"),
    ],
)
def test_a_jobs_identity_counts_only_once_both_sides_have_waited_for_the_secret(leader, follower, outcome):
    async def meet():
        listener = tcp.Listener("127.0.0.1", 0, Tokens(*leader), Channel.close, Tasks(pytest.fail))
        try:
            (await tcp.dial([("127.0.0.1", listener.port)], Tokens(*follower))).abort()
        except tcp.WrongSecret as error:
            return "never" if error.is_final else "later"
        except tcp.WrongToken:
            return "another job"
        finally:
            listener.close()
        return "in"

    assert asyncio.run(meet()) == outcome


def test_stacks_survive_packing_and_equal_ones_are_read_once():
    here, there = (Stacks((Frame("caf\udce9.py", line, "train"),)) for line in (1, 2))
    sent = [Snapshot(rank, "n0", "running", stacks=stacks) for rank, stacks in enumerate([here, there, here, Stacks()])]
    line = Envelope(Snapshots.packed(sent), request=1).encode()
    first, second = (decode(line).message.unpacked("n0") for _ in range(2))
    assert first == sent
    assert first[0].stacks is second[2].stacks

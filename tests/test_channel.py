"""The orders of events in a channel that real processes reach too rarely to test."""

import socket

import pytest

from vecenv.workers.channel import MAILBOX_SIZE, WATCHING, Channel, frame


@pytest.fixture
def ends():
    there, back = (memoryview(bytearray(MAILBOX_SIZE)) for _ in range(2))
    a, b = socket.socketpair()
    with a, b:
        sender, receiver = Channel(a, there, back), Channel(b, back, there)
        receiver.inbox[WATCHING] = 1
        yield sender, receiver


def bodies(frames):
    return [bytes(body) for body, _ in frames]


def test_the_mailbox_keeps_its_place_in_the_order(ends):
    sender, receiver = ends
    sent = [b"boxed", b"second", b"x" * MAILBOX_SIZE]
    for body in sent:
        sender.send(frame(body), pytest.fail)
    assert bodies(receiver.receive()) + bodies(receiver.receive()) == sent


@pytest.mark.parametrize("sent", [[b"boxed"], [b"boxed", b"second"]])
def test_a_frame_boxed_during_a_read_is_not_missed(ends, monkeypatch, sent):
    sender, receiver = ends
    read = receiver._read

    def send_and_read():
        for body in sent:
            sender.send(frame(body), pytest.fail)
        return read()

    monkeypatch.setattr(receiver, "_read", send_and_read)
    assert bodies(receiver.receive()) == sent

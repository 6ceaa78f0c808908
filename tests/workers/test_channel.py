"""The orders of events in a channel that real processes reach too rarely to test."""

import socket

import pytest

from vecenv import system
from vecenv.workers.process.channel import EMPTY, MAILBOX_SIZE, WATCHING, Channel, frame, send_again, take_if_all_empty
from vecenv.workers.process.waiting import Waiter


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


def test_a_frame_is_sent_again_only_from_an_idle_mailbox_that_holds_it(ends):
    sender, receiver = ends
    first, second = frame(b"first"), frame(b"second")
    for data, body in ((first, b"first"), (second, b"second"), (first, b"first")):
        assert not send_again([sender], data)
        sender.send(data, pytest.fail)
        assert not send_again([sender], data)  # it has not been read
        assert bodies(receiver.receive()) == [body]
        assert send_again([sender], data) and bodies(receiver.receive()) == [body]
    receiver.inbox[WATCHING] = 0
    assert not send_again([sender], first) and not receiver.receive()


def test_only_empty_frames_are_taken_unseen(ends):
    sender, receiver = ends
    sender.send(frame(b"news"), pytest.fail)
    assert not take_if_all_empty([receiver]) and bodies(receiver.receive()) == [b"news"]
    sender.send(EMPTY, pytest.fail)
    assert take_if_all_empty([receiver]) and not take_if_all_empty([receiver]) and not receiver.receive()


@pytest.mark.skipif(not system.ORDERED_STORES, reason="a waiter uses no mailboxes here")
def test_a_waiter_that_has_stopped_watching_still_finds_a_boxed_frame(ends):
    sender, receiver = ends
    waiter = Waiter()
    waiter.add(receiver, "owner")
    sender.send(frame(b"boxed"), pytest.fail)
    assert waiter.wait(0) == ["owner"]

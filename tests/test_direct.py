"""The direct connection lets in nobody but the driver. These strangers talk only to this test's own port."""

import contextlib
import os
import socket
import threading

import pytest
import zmq

from vecrt.cluster import direct


@pytest.fixture
def served():
    listener, requests = direct.Listener("127.0.0.1", None), []
    thread = threading.Thread(
        target=listener.serve, args=(lambda request: requests.append(request) or [request],)
    )
    thread.start()
    context = zmq.Context()
    yield context, listener.invitation, requests
    context.destroy(0)
    thread.join(10)
    assert not thread.is_alive()


def address_of(invitation):
    host, port = invitation.endpoint.removeprefix("tcp://").split(":")
    return host, int(port)


def gets_an_answer(context, invitation, password):
    with context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        if password:
            stranger.plain_username, stranger.plain_password = b"driver", password
        stranger.connect(invitation.endpoint)
        with contextlib.suppress(zmq.Again):
            stranger.send(b"a stranger's request", zmq.NOBLOCK)
        return bool(stranger.poll(200))


def assert_echoes(driver):
    driver.send(b"hello")
    assert driver.poll(2000) and driver.recv() == b"hello"


def test_a_peer_without_the_secret_is_refused_before_and_after_the_driver_comes(served):
    context, invitation, requests = served
    assert not any(gets_an_answer(context, invitation, password) for password in (None, os.urandom(32)))
    driver = direct.connect(context, invitation)
    assert_echoes(driver)
    assert not any(
        gets_an_answer(context, invitation, x) for x in (None, os.urandom(32), invitation.password)
    )
    assert_echoes(driver)
    assert requests == [b"hello"] * 2


def test_random_bytes_and_half_open_connections_harm_nothing(served):
    context, invitation, requests = served
    greetings = [
        b"",
        b"\x01\x00",
        b"\xff" + bytes(8) + b"\x7f\x01",
        b"\xff" + bytes(8) + b"\x7f\x03\x01PLAIN",
    ]
    with contextlib.ExitStack() as stack:

        def pester():
            for greeting in greetings:
                for size in (0, 7, 5000):
                    with contextlib.suppress(ConnectionError):
                        stranger = stack.enter_context(socket.create_connection(address_of(invitation)))
                        stranger.sendall(greeting + os.urandom(size))

        pester()
        driver = direct.connect(context, invitation)
        for _ in range(3):
            pester()
            assert_echoes(driver)
    assert requests == [b"hello"] * 3


def test_the_driver_reads_nothing_from_a_listener_that_lacks_the_answer(served):
    context, invitation, _ = served
    with pytest.raises(ConnectionError):
        direct.connect(context, invitation._replace(answer=os.urandom(32)))

"""The direct connection lets in nobody but the driver. These strangers talk only to this test's own port."""

import contextlib
import os
import select
import socket
import struct
import threading

import pytest
import zmq

from tests.checks import needs_linux
from vecrt.cluster import direct


class Served:
    """A listener that echoes each request."""

    def __init__(self, encrypts):
        self.credentials = direct.Credentials.new(encrypts)
        listener = direct.Listener("127.0.0.1", None, self.credentials.shown, encrypts)
        self.invitation, self.requests, self.context = listener.invitation, [], zmq.Context()
        self.address = "127.0.0.1", int(self.invitation.endpoint.rpartition(":")[2])
        self.thread = threading.Thread(target=listener.serve, args=(self.echo,))
        self.thread.start()

    def echo(self, request):
        self.requests.append(request)
        return [request]

    def connect(self, **changes):
        return direct.connect(self.context, self.invitation._replace(**changes), self.credentials, silence=30)

    def close(self):
        self.context.destroy(0)
        self.thread.join(10)
        assert not self.thread.is_alive()


@pytest.fixture(params=[True, False], ids=["encrypted", "plain"])
def served(request):
    with contextlib.closing(Served(request.param)) as served:
        yield served


def assert_echoes(driver, request=b"hello"):
    direct.send_request(driver, request)
    assert driver.poll(5000) and driver.recv() == request


def test_a_peer_with_other_credentials_is_refused(served, monkeypatch):
    others = direct.Credentials.new(encrypts=served.invitation.public_key is not None)
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(direct, "CONNECT_SECONDS", 0.3)
        direct.connect(served.context, served.invitation, others, silence=30)
    assert_echoes(served.connect())
    assert served.requests == [b"hello"]


@pytest.mark.parametrize("size", [1, 4096, 4097, 1_000_000])
def test_a_request_of_any_size_arrives_whole(served, size):
    assert_echoes(served.connect(), os.urandom(size))


def test_the_pieces_that_an_interrupt_leaves_are_dropped(served):
    driver = served.connect()
    driver.send(b"1the first piece of a request that was given up", zmq.SNDMORE)
    assert_echoes(driver)


@needs_linux
def test_the_port_is_shut_once_the_driver_is_in(served):
    driver = served.connect()
    with pytest.raises(TimeoutError):
        socket.create_connection(served.address, timeout=0.3)
    assert_echoes(driver)


def test_a_stranger_who_announces_a_long_frame_is_dropped_at_once(served):
    mechanism = b"CURVE" if served.invitation.public_key else b"PLAIN"
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism.ljust(52, b"\0")
    with socket.create_connection(served.address, timeout=2) as stranger:
        stranger.sendall(greeting + b"\x06" + struct.pack(">Q", 10_000))
        with contextlib.suppress(ConnectionResetError):
            while stranger.recv(1000):
                pass
    assert_echoes(served.connect())


def test_random_bytes_and_half_open_connections_harm_nothing(served):
    greetings = [
        b"",
        b"\x01\x00",
        b"\xff" + bytes(8) + b"\x7f\x01",
        b"\xff" + bytes(8) + b"\x7f\x03\x01CURVE",
    ]
    with contextlib.ExitStack() as stack:
        for greeting in greetings:
            for size in (0, 7, 5000):
                stranger = stack.enter_context(socket.create_connection(served.address))
                stranger.sendall(greeting + os.urandom(size))
        assert_echoes(served.connect())
    assert served.requests == [b"hello"]


def test_the_driver_refuses_a_listener_that_has_another_key(monkeypatch):
    monkeypatch.setattr(direct, "CONNECT_SECONDS", 0.3)
    with contextlib.closing(Served(encrypts=True)) as served, pytest.raises(ConnectionError):
        served.connect(public_key=zmq.curve_keypair()[0])


def relay(server, address, seen):
    """Pass one connection on to `address`, and note all its bytes."""
    with server.accept()[0] as first, socket.create_connection(address) as second:
        while True:
            for source in select.select([first, second], [], [])[0]:
                if not (data := source.recv(65536)):
                    return
                seen += data
                (second if source is first else first).sendall(data)


def test_a_known_observation_is_in_the_connections_bytes_only_without_encryption(served):
    observation, seen = struct.pack("4f", 0.25, -1.5, 3.125, 42.0), bytearray()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=relay, args=(server, served.address, seen), daemon=True).start()
        assert_echoes(served.connect(endpoint=f"tcp://127.0.0.1:{server.getsockname()[1]}"), observation)
    assert len(seen) > 100
    assert (observation in seen) == (served.invitation.public_key is None)

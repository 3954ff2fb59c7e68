"""The direct connection between the driver and an actor, over ZeroMQ.

Two secrets pass through Ray. The driver gives the first in ZeroMQ's PLAIN handshake, before which no message
is accepted. The actor's first message is the second. After that the port admits nobody, and nothing
reconnects.
"""

import contextlib
import hmac
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import zmq

CONNECT_SECONDS = 5.0
_LARGEST = 1 << 32


class Invitation(NamedTuple):
    endpoint: str
    password: bytes
    answer: bytes


def _socket(context: "zmq.Context[Any]", endpoint: str) -> "zmq.Socket[Any]":
    socket = context.socket(zmq.DEALER)
    socket.linger, socket.maxmsgsize, socket.ipv6 = 0, _LARGEST, "[" in endpoint
    socket.handshake_ivl = int(1000 * CONNECT_SECONDS)
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30  # Firewalls forget silent connections.
    return socket


def is_connected(socket: "zmq.Socket[Any]") -> bool:
    return bool(int(socket.events) & (zmq.POLLIN | zmq.POLLOUT))


class Listener:
    """The actor's end. It binds to `address`, on the first of `ports` that is free or else on any."""

    def __init__(self, address: str, ports: Sequence[int] | None) -> None:
        host = f"tcp://[{address}]" if ":" in address else f"tcp://{address}"
        self._context = zmq.Context()
        self._gate = self._context.socket(zmq.REP)  # ZeroMQ asks here whom to admit.
        self._gate.bind("inproc://zeromq.zap.01")
        self._socket = _socket(self._context, host)
        self._socket.plain_server, self._socket.zap_domain = True, b"vecrt"
        for port in map(str, ports or "*"):
            with contextlib.suppress(zmq.ZMQError):
                self._socket.bind(f"{host}:{port}")
                break
        else:
            self._context.destroy(0)
            raise OSError(f"none of the ports {ports} is free on {address}")
        endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.invitation = Invitation(endpoint, secrets.token_bytes(32), secrets.token_bytes(32))

    def serve(self, exchange: Callable[[bytes], list[Any]]) -> None:
        """Answer each request with the frames of `exchange`, until the driver hangs up or never comes."""
        socket = self._socket
        try:
            if not self._admit():
                return
            socket.rcvtimeo = socket.sndtimeo = 100
            socket.send(self.invitation.answer)
            while True:
                try:
                    request = socket.recv()
                except zmq.Again:
                    if is_connected(socket):
                        continue
                    return
                *frames, last = exchange(request)
                for frame in frames:
                    socket.send(frame, zmq.SNDMORE, copy=False)
                socket.send(last, copy=False)  # pyzmq copies a small one all the same.
        except zmq.Again:
            pass
        finally:
            self._context.destroy(0)

    def _admit(self) -> bool:
        deadline = time.monotonic() + CONNECT_SECONDS
        while (
            self._gate.poll(max(0, int(1000 * (deadline - time.monotonic())))) and time.monotonic() < deadline
        ):
            version, number, *_, password = self._gate.recv_multipart()
            is_driver = hmac.compare_digest(password, self.invitation.password)
            self._gate.send_multipart([version, number, b"200" if is_driver else b"400", b"", b"", b""])
            if is_driver:
                is_open = self._socket.poll(int(1000 * CONNECT_SECONDS), zmq.POLLOUT)
                self._gate.close(0)
                return bool(is_open)
        return False


def connect(context: "zmq.Context[Any]", invitation: Invitation) -> "zmq.Socket[Any]":
    """The driver's end."""
    socket = _socket(context, invitation.endpoint)
    socket.plain_username, socket.plain_password, socket.reconnect_ivl = b"driver", invitation.password, -1
    socket.connect(invitation.endpoint)
    if not socket.poll(int(1000 * CONNECT_SECONDS)) or not hmac.compare_digest(
        socket.recv(), invitation.answer
    ):
        socket.close()
        raise ConnectionError(f"{invitation.endpoint} cannot be reached")
    return socket

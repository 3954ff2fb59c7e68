"""The direct connection between the driver and an actor, over ZeroMQ.

Each side makes a pair of CURVE keys, and the public ones pass through Ray. The actor admits only the driver,
and then shuts its port. Nothing reconnects.
"""

import contextlib
import ctypes
import hmac
import secrets
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

CONNECT_SECONDS = 5.0
# A listener has one limit for the frames of strangers and of the driver, so a request goes in small pieces.
_PIECE = 4096
_LARGEST_FRAME = _PIECE + 64  # With what CURVE adds.
_FIRST, _LATER = b"1", b"2"  # The first byte of a piece.
_HEARTBEAT_MS = 500
_WAIT_MS = 100
_SO_ATTACH_FILTER = 26
_MORE_AT_ONCE = int(zmq.NOBLOCK | zmq.SNDMORE)

Socket = zmq.Socket


class Credentials(NamedTuple):
    """The driver's. Without encryption, `shown` is a password, and there is no secret key."""

    shown: bytes
    secret_key: bytes | None

    @classmethod
    def new(cls, encrypts: bool) -> "Credentials":
        return cls(*zmq.curve_keypair()) if encrypts else cls(secrets.token_hex(20).encode(), None)


class Invitation(NamedTuple):
    endpoint: str
    public_key: bytes | None


def _new_socket(context: "zmq.Context[Any]", endpoint: str) -> "Socket[Any]":
    made = context.socket(zmq.DEALER)
    made.linger = 0
    made.ipv6 = "[" in endpoint
    made.handshake_ivl = int(1000 * CONNECT_SECONDS)
    return made


def is_connected(connection: "Socket[Any]") -> bool:
    return bool(int(connection.events) & (zmq.POLLIN | zmq.POLLOUT))


def _listening_socket(address: str, ports: Sequence[int] | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in ports or [0]:
        with contextlib.suppress(OSError):
            return socket.create_server((address, port), family=family)
    raise OSError(f"none of the ports {ports} is free on {address}")


class Listener:
    """The actor's end. It binds to `address`, on the first of `ports` that is free or else on any.

    `shown` is that of the driver's `Credentials`.
    """

    def __init__(self, address: str, ports: Sequence[int] | None, shown: bytes, encrypts: bool) -> None:
        self._port = _listening_socket(address, ports)
        self._port.setblocking(False)
        host = f"[{address}]" if ":" in address else address
        endpoint = f"tcp://{host}:{self._port.getsockname()[1]}"
        self._context = zmq.Context()
        self._gate = self._context.socket(zmq.REP)  # ZeroMQ asks here whom to admit.
        self._gate.bind("inproc://zeromq.zap.01")
        self._socket = _new_socket(self._context, endpoint)
        self._socket.maxmsgsize = _LARGEST_FRAME
        self._socket.zap_domain = b"vecrt"
        self._socket.tcp_keepalive = 1
        public_key = None
        if encrypts:
            public_key, self._socket.curve_secretkey = zmq.curve_keypair()
            self._socket.curve_server = True
        else:
            self._socket.plain_server = True
        self._expected = z85.decode(shown) if encrypts else shown
        self._socket.setsockopt(zmq.USE_FD, self._port.dup().detach())
        self._socket.bind(endpoint)
        self.invitation = Invitation(endpoint, public_key)

    def serve(self, exchange: Callable[[bytes], list[Any]]) -> None:
        """Answer each request with the frames of `exchange`, until the driver hangs up or never comes."""
        try:
            if self._admit():
                self._shut_port()
                self._answer_requests(exchange)
        finally:
            self._context.destroy(0)
            self._port.close()

    def _admit(self) -> bool:
        deadline = time.monotonic() + CONNECT_SECONDS
        while (left := deadline - time.monotonic()) > 0 and self._gate.poll(int(1000 * left)):
            version, number, *_, shown = self._gate.recv_multipart()
            is_driver = hmac.compare_digest(shown, self._expected)
            self._gate.send_multipart([version, number, b"200" if is_driver else b"400", b"", b"", b""])
            if is_driver:
                is_open = self._socket.poll(int(1000 * CONNECT_SECONDS), zmq.POLLOUT)
                self._gate.close(0)  # No later handshake can finish.
                return bool(is_open)
        return False

    def _shut_port(self) -> None:
        """`unbind` would end the driver's connection too, so the kernel is told to drop every newcomer."""
        if sys.platform == "linux":
            keep_no_bytes = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # BPF's `ret #0`.
            program = struct.pack("HP", 1, ctypes.addressof(keep_no_bytes))
            self._port.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)

    def _answer_requests(self, exchange: Callable[[bytes], list[Any]]) -> None:
        connection = self._socket
        connection.rcvtimeo = connection.sndtimeo = _WAIT_MS
        frames = [b"welcome"]
        while is_connected(connection):
            with contextlib.suppress(zmq.Again):  # Nothing has come, or the driver has gone.
                if frames:
                    for frame in frames[:-1]:
                        connection.send(frame, zmq.SNDMORE, copy=False)
                    connection.send(frames[-1], copy=False)  # pyzmq copies a small one all the same.
                    frames = []
                frames = exchange(_receive_request(connection))


def _receive_request(connection: "Socket[Any]") -> bytes:
    """An interrupt in the driver may leave the first pieces of a request, which then precede the next one."""
    pieces = [connection.recv()]
    while connection.rcvmore:
        pieces.append(connection.recv())
        if pieces[-1].startswith(_FIRST):
            del pieces[:-1]
    return b"".join([piece[1:] for piece in pieces])


def send_request(connection: "Socket[Any]", request: bytes) -> None:
    """If the connection has ended, nothing is sent."""
    with contextlib.suppress(zmq.Again):
        for start in range(0, len(request), _PIECE):
            piece = (_LATER if start else _FIRST) + request[start : start + _PIECE]
            connection.send(piece, _MORE_AT_ONCE if start + _PIECE < len(request) else zmq.NOBLOCK)


def connect(
    context: "zmq.Context[Any]", invitation: Invitation, credentials: Credentials, silence: float
) -> "Socket[Any]":
    """The driver's end. It hangs up if the actor's ZeroMQ thread does not answer for `silence` seconds."""
    connection = _new_socket(context, invitation.endpoint)
    connection.reconnect_ivl = -1
    connection.heartbeat_ivl = _HEARTBEAT_MS
    connection.heartbeat_timeout = int(1000 * silence)
    if credentials.secret_key is None:
        connection.plain_username, connection.plain_password = b"driver", credentials.shown
    else:
        connection.curve_publickey, connection.curve_secretkey = credentials
        connection.curve_serverkey = invitation.public_key
    connection.connect(invitation.endpoint)
    if not connection.poll(int(1000 * CONNECT_SECONDS)):
        connection.close()
        raise ConnectionError(f"{invitation.endpoint} cannot be reached")
    connection.recv()
    return connection

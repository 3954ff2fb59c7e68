"""The driver's way to one actor: Ray calls at first, and then the direct connection if there can be one."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

import ray
import zmq

from vecrt.cluster import direct
from vecrt.cluster.actors import Actor
from vecrt.cluster.placement import Needs

_VERDICT_SECONDS = 0.5  # For Ray to say why a connection has ended.
_CHECK_SECONDS = 0.1  # Between two looks for connections that have ended.

Frames = list[Any]


class Silence(ray.exceptions.RayError):
    """The actor does not answer, and Ray knows of no cause."""


class Link:
    """It carries one request at a time, and each gets one reply.

    Attributes:
        socket: That of the direct connection, once there is one.
        call: The pending Ray call: one exchange, or with a socket the loop that serves it.
    """

    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self.socket: Any = None
        self.call: Any = None

    def connect(self, context: "zmq.Context[Any]", needs: Needs, silence: float) -> None:
        """Raises a `ConnectionError` with the reason, if it has to go on with Ray calls."""
        handle, credentials = self.actor.handle, direct.Credentials.new(needs.encrypt)
        listening = handle.listen.remote(needs.ports, credentials.shown, needs.encrypt)
        invitation = ray.get(listening, timeout=silence + direct.CONNECT_SECONDS)
        if isinstance(invitation, str):
            raise ConnectionError(invitation)
        self.call = handle.serve.remote()
        try:
            self.socket = direct.connect(context, invitation, credentials, silence)
        except ConnectionError as error:
            raise ConnectionError(f"{error}; open ports in the firewall, and pass them as `ports`") from None

    def send(self, request: bytes) -> None:
        if self.socket is None:
            self.call = self.actor.handle.call.remote(request)
        else:
            direct.send_request(self.socket, request)

    def receive(self) -> Frames:
        """Once `wait_for_replies` has returned this link. It raises a `RayError` if the actor is lost."""
        if self.socket is None:
            return ray.get(self.call)
        try:
            frames = [self.socket.recv(zmq.NOBLOCK)]
        except zmq.Again:
            if ray.wait([self.call], timeout=_VERDICT_SECONDS)[0]:
                ray.get(self.call)
            raise Silence("it does not answer, or its connection was cut") from None
        while self.socket.rcvmore:
            frames.append(self.socket.recv(copy=False).buffer)
        return frames

    def drop_partial_reply(self) -> None:
        """After an interrupt in `receive`."""
        while self.socket is not None and self.socket.rcvmore:
            self.socket.recv()

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()


class Waiter:
    """Waits for several links at once."""

    def __init__(self) -> None:
        self._next_check = 0.0

    def wait_for_replies(self, links: Sequence[Link], every: bool, timeout: float) -> list[Link]:
        """Return those that have a reply, or are lost. `every` saves wake-ups if all are Ray calls."""
        by_socket = {link.socket: link for link in links if link.socket is not None}
        if len(by_socket) == len(links):
            return self._poll(by_socket, timeout)
        by_call = {link.call: link for link in links if link.socket is None}
        ready = self._poll(by_socket, timeout) if by_socket else []
        # One wait for all, since Ray's cost for each is about that of a call.
        wanted = len(by_call) if every else 1
        done, _ = ray.wait(list(by_call), num_returns=wanted, timeout=0 if by_socket else timeout)
        return ready + [by_call[call] for call in done]

    def _poll(self, by_socket: dict[Any, Link], timeout: float) -> list[Link]:
        found = zmq.zmq_poll([(socket, zmq.POLLIN) for socket in by_socket], int(1000 * timeout))
        ready = [by_socket[socket] for socket, _ in found]
        if monotonic() > self._next_check:
            self._next_check = monotonic() + _CHECK_SECONDS
            ready += [link for socket, link in by_socket.items() if not direct.is_connected(socket)]
        return ready

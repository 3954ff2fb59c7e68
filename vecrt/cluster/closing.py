"""Having the actors close their envs."""

import pickle
from time import monotonic

import ray

from vecrt.cluster.link import Link, Waiter
from vecrt.cluster.messages import CLOSED
from vecrt.system.clock import SLICE
from vecrt.worker.progress import CLOSE_SECONDS


def close_envs(are_busy: dict[Link, bool], grace: float, turns: int) -> None:
    """Each actor gets `grace` seconds for each of `turns` things that it closes.

    This is a message, and not the end of the connection, which a fork of the driver would keep open. An actor
    that is busy must first answer its request, and is given up if it takes too long for that.
    """
    began = monotonic()
    deadlines = {}
    for link, is_busy in are_busy.items():
        link.drop_partial_reply()
        if not is_busy:
            link.send(pickle.dumps(float(grace)))
        deadlines[link] = began + (min(grace, CLOSE_SECONDS) if is_busy else grace * turns)
    busy = {link for link, is_busy in are_busy.items() if is_busy}
    waiter = Waiter()
    while deadlines:
        for link in waiter.wait_for_replies(list(deadlines), every=False, timeout=SLICE):
            try:
                is_done = link.receive() == [CLOSED]
            except ray.exceptions.RayError:
                is_done = True
            if is_done:
                del deadlines[link]
            elif link in busy:
                busy.remove(link)
                link.send(pickle.dumps(float(grace)))
                deadlines[link] = monotonic() + grace * turns
        deadlines = {link: deadline for link, deadline in deadlines.items() if deadline > monotonic()}

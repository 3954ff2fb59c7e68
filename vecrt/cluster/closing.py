"""Having the actors close their envs."""

import logging
import pickle
from time import monotonic

import ray

from vecrt.cluster.link import Link, Waiter
from vecrt.cluster.messages import CLOSED
from vecrt.system.clock import SLICE
from vecrt.worker.progress import CLOSE_SECONDS

logger = logging.getLogger("vecrt")


def close_envs(are_busy: dict[Link, bool], grace: float, turns: int) -> None:
    """Each actor gets `grace` seconds for each of `turns` things that it closes.

    This is a message, and not the end of the connection, which a fork of the driver would keep open. An actor
    that is busy must first answer its request, and is given up if it takes too long for that.
    """
    busy = {link for link, is_busy in are_busy.items() if is_busy}
    deadlines = dict.fromkeys(busy, monotonic() + min(grace, CLOSE_SECONDS))

    def ask(link: Link) -> None:
        link.send(pickle.dumps(float(grace)))
        deadlines[link] = monotonic() + grace * turns

    def give_up(link: Link) -> None:
        del deadlines[link]
        logger.warning("actor %d did not answer, so its envs may not have been closed", link.actor.index)

    for link in are_busy:
        link.drop_partial_reply()
        if link not in busy:
            ask(link)
    waiter = Waiter()
    while deadlines:
        for link in waiter.wait_for_replies(list(deadlines), every=False, timeout=SLICE):
            try:
                first, *warnings = link.receive()
            except ray.exceptions.RayError:
                give_up(link)
                continue
            if first == CLOSED:
                del deadlines[link]
                for warning in warnings:
                    logger.warning("%s", bytes(warning).decode())
            elif link in busy:
                busy.remove(link)
                ask(link)
        for link in [link for link, deadline in deadlines.items() if deadline < monotonic()]:
            give_up(link)

"""Reading the settings of formats 1 and 2, and their exact resumes, which name classes that are gone."""

import pickle
from typing import Any, NamedTuple

import numpy as np

from vecrt.acting.counting import EpisodeCounter
from vecrt.acting.state import Carried
from vecrt.batching import events
from vecrt.batching.batch import Batch
from vecrt.batching.concatenation import take
from vecrt.batching.layout import Layout
from vecrt.learning.agents.agent import Agent
from vecrt.learning.agents.off_policy import OffPolicyAgent
from vecrt.learning.agents.replay import Transitions


def settings_fields(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """An older run keeps the scaling and the layout that it was trained with."""
    given = fields.get("hyperparameters", {})
    if version >= 3 or not isinstance(given, dict):
        return fields
    then: dict[str, Any] = {"guess_by": "dtype"}
    if fields.get("algo", "ppo") == "ppo" and given.get("normalize_rewards", True):
        then["reward_clip"] = 10.0
    return fields | {"hyperparameters": then | given}


class View(NamedTuple):
    """Where a collector stood. `acting` is true for each row whose next action would be used."""

    observations: Any
    masks: np.ndarray | None
    acting: np.ndarray
    rebuilt: Any


class Chunk(NamedTuple):
    """A part of a replay buffer. Each transition leads from `rows` to `next_rows` of `observations`."""

    observations: Any
    masks: Any
    rows: np.ndarray
    next_rows: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray


class Attributes:
    """Any other object, with the attributes that it had."""


_THEN = {
    "vecrt.batching.rollouts.View": View,
    "vecrt.batching.rollouts.Tally": Attributes,
    "vecrt.learning.agents.memory.Memory": Attributes,
    "vecrt.learning.agents.ppo._Carried": Attributes,
    "vecrt.learning.agents.replay.Replay": Attributes,
    "vecrt.learning.agents.replay.Transitions": Chunk,
}


class Unpickler(pickle.Unpickler):
    """Loads stand-ins for the classes that formats 1 and 2 pickled. Newer files have none of them."""

    def find_class(self, module: str, name: str) -> Any:
        return _THEN.get(f"{module}.{name}") or super().find_class(module, name)


def collector_transient(values: tuple[Any, ...], agent: Agent, has_agents: bool) -> tuple[Any, ...]:
    """Return a `Collector.transient` of any version in today's form."""
    if not isinstance(values[0], View):
        return values
    view, tally, starts, of_ppo = values
    size = len(starts)
    start_events = np.where(starts, np.uint8(events.FRESH | events.VOID), np.uint8(0))
    idle_events = np.where(view.acting, np.uint8(0), np.uint8(events.IDLE))
    found = start_events | idle_events
    no_flags = np.zeros(size, np.bool_)
    last = Batch(slice(0, size), view.observations, np.zeros(size), no_flags, no_flags, found, {})
    counter = EpisodeCounter(size, has_agents)
    counter.take_up(tally.returns, np.where(tally.whole, tally.lengths, np.nan))
    carried = Carried(stale=no_flags.copy()).for_call(agent, agent.parameters.mask_key)
    carried.masks = view.masks
    if of_ppo is not None and of_ppo.memory is not None:
        carried.state = of_ppo.memory._states
    agent_carried = None if of_ppo is None else {"discounted": of_ppo.discounted}
    return last, counter, carried, agent_carried


def agent_transient(values: dict[str, Any], agent: Agent) -> dict[str, Any]:
    """Return an `Agent.transient` of any version in today's form."""
    if "_rng" not in values:
        return values
    if not isinstance(agent, OffPolicyAgent):
        return {"rng": values["_rng"]}
    layout = Layout(agent.spaces.observation)
    for chunk in values["_replay"]._chunks:
        agent.replay.add(_as_one_step(layout, chunk))
    return agent.transient | {"rng": values["_rng"], "owed": values["_owed"], "tails": {}}


def _as_one_step(layout: Layout, chunk: Chunk) -> Transitions:
    """A chunk's rewards are summed already, so no transition leads on to another."""
    count = len(chunk.rows)
    order = np.concatenate([chunk.rows, chunk.next_rows])
    return Transitions(
        observations=take(layout, chunk.observations, order),
        masks=None if chunk.masks is None else chunk.masks[order],
        valid=np.ones((1, count), np.bool_),
        starts=np.ones((1, count), np.bool_),
        next_rows=count + np.arange(count)[None],
        actions=chunk.actions[None],
        rewards=chunk.rewards[None],
        discounts=chunk.discounts[None],
        goes_on=np.zeros((1, count), np.bool_),
        stream=0,
        number=0,
    )

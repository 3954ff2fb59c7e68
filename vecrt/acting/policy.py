"""What users write in order to act."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Context:
    """What a `Policy` knows about its batch beside the observations. Each field has one entry for each row.

    They are NumPy arrays, or tensors if the vector env has a `device`.

    Attributes:
        rows: The row's number in the vector env.
        starts: True if this observation is the first of an episode.
        active: False if the row's action and new state will be dropped: the row is an absent agent, is about
            to be reset, or has nothing left to play.
        state: What the last `Decision` gave, or `initial_state()` at a start.
        masks: The legal actions if `mask_key` is given, and otherwise None.
    """

    rows: Any
    starts: Any
    active: Any
    state: Any
    masks: Any


@dataclass(slots=True)
class Decision:
    """What a policy returns if it has more to say than its actions.

    Attributes:
        actions: A batch, as `step` takes it.
        state: The next `context.state` of each row. It has the form of `initial_state()`, with a first axis
            for the rows.
        extras: Arrays by name, each with a first axis for the rows, that become `rollout.extras`.
    """

    actions: Any
    state: Any = None
    extras: Mapping[str, Any] | None = None


class Policy(ABC):
    """A policy that has memory, or that needs to know more than the observations.

    vecrt keeps its state for each row, and may call it with any rows in any order. So it keeps nothing about
    an episode in its own attributes.
    """

    def initial_state(self) -> Any:
        """The state of one row at the start of an episode: an array, a dict or tuple of arrays, or None."""
        return None

    @abstractmethod
    def act(self, observations: Any, context: Context) -> Any:
        """Choose the actions for a batch of any size.

        Args:
            observations: One observation for each row of the batch.
            context: Which rows these are, with their states and legal actions.

        Returns:
            A `Decision`. A policy that has no state may return just the actions.
        """


AnyPolicy = Policy | Callable[[Any], Any]


def check_policy(policy: object) -> None:
    if isinstance(policy, type) and issubclass(policy, Policy):
        raise TypeError(f"`policy` is the class {policy.__name__}: pass an instance of it")
    if not isinstance(policy, Policy) and not callable(policy):
        raise TypeError(
            f"`policy` must be a function from observations to actions, or a vecrt.Policy, got {policy!r:.80}"
        )

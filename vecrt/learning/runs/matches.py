"""An agent against an opponent, which plays all the other seats."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from vecrt.acting.episode import Episode
from vecrt.acting.policy import Context, Decision, Policy
from vecrt.batching.layout import Layout
from vecrt.learning.agents.actions import Actions, Outputs


class RandomMoves(Policy):
    """Each legal action is as likely as any other."""

    def __init__(self, space: Space[Any], seed: int) -> None:
        self._actions = Actions(space)
        self._rng = np.random.default_rng(seed)

    def act(self, observations: Any, context: Context) -> Decision:
        rows = len(context.rows)
        actions = self._actions
        outputs: Outputs = {
            "logits": np.zeros((rows, actions.logits), np.float32),
            "means": self._rng.uniform(-1, 1, (rows, actions.reals)),
            "log_stds": np.full((rows, actions.reals), -np.inf),
        }
        return Decision(actions.for_env(actions.choose(outputs, context.masks, self._rng)))


class Match(Policy):
    """`player` has one of the `seats`, and `opponent` the rest. Both act on every row; the seat picks one."""

    def __init__(self, player: Policy, opponent: Policy, seat: int, seats: int, space: Space[Any]) -> None:
        self._sides = {"player": player, "opponent": opponent}
        self._seat = seat
        self._seats = seats
        self._layout = Layout(space, "action")

    def initial_state(self) -> Any:
        states = {name: side.initial_state() for name, side in self._sides.items()}
        kept = {name: state for name, state in states.items() if state is not None}
        return kept if kept else None

    def act(self, observations: Any, context: Context) -> Decision:
        states = dict(context.state or {})
        leaves = {}
        for name, side in self._sides.items():
            own = Context(context.rows, context.starts, context.active, states.get(name), context.masks)
            decision = side.act(observations, own)
            leaves[name] = self._layout.split(decision.actions)
            if name in states:
                states[name] = decision.state
        is_players = context.rows % self._seats == self._seat
        for chosen, players in zip(leaves["opponent"], leaves["player"]):
            chosen[is_players] = players[is_players]
        return Decision(self._layout.build(leaves["opponent"]), states or None)


def count_outcomes(episodes: Sequence[Episode], seats: Sequence[int]) -> dict[str, Any]:
    """A win is a higher return than that of every other agent who played, and a draw is an equal one."""
    margins = []
    for episode, seat in zip(episodes, seats):
        rivals = np.array(episode.played) | (episode.total_reward != 0)
        rivals[seat] = False
        best_rival = episode.total_reward[rivals].max() if rivals.any() else 0.0
        margins.append(episode.total_reward[seat] - best_rival)
    wins = sum(margin > 0 for margin in margins)
    draws = sum(margin == 0 for margin in margins)
    losses = len(margins) - wins - draws
    return {
        "wins": int(wins),
        "draws": int(draws),
        "losses": int(losses),
        "win_rate": float(wins / len(margins)),
        "draw_rate": float(draws / len(margins)),
        "loss_rate": float(losses / len(margins)),
    }

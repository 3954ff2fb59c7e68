"""Playing an evaluation's episodes: on each task, and against an opponent from each seat."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vecrt.acting.episode import Episode
from vecrt.acting.policy import Policy
from vecrt.learning.agents.agent import Agent
from vecrt.learning.runs import scoring
from vecrt.learning.runs.loading import Stored
from vecrt.learning.runs.matches import Match, RandomMoves, count_outcomes
from vecrt.learning.runs.parts import Parts
from vecrt.learning.runs.settings import Settings
from vecrt.learning.runs.tasks import Tasks, spaces_of
from vecrt.vector.episodes import run_episodes
from vecrt.vector.lockstep import AsyncVectorEnv

MAX_STEPS = 100_000
RANDOM = "random"
SELF = "self"

Opponent = Agent | str  # RANDOM or SELF.


def load_opponent(name: str | os.PathLike[str] | None, settings: Settings, envs: AsyncVectorEnv) -> Opponent:
    """`settings` are those of the run that is evaluated."""
    if name is None:
        return RANDOM if envs._plan.takes_turns and len(envs.agents) > 1 else SELF
    if name == SELF:
        return SELF
    if len(envs.agents) < 2:
        raise ValueError("an `opponent` needs an env with several agents")
    if name == RANDOM:
        return RANDOM
    path = Path(name)
    if path.suffix == ".safetensors":
        stored = Stored(path.parent, best=False, parts=Parts(), file=path.name)
    else:
        stored = Stored(path, best=False, parts=Parts())
    for field in ("wrappers", "pad"):
        if getattr(stored.settings, field) != getattr(settings, field):
            raise ValueError(
                f"the opponent in {path} was trained with other `{field}`, so it cannot play here"
            )
    try:
        opponent = stored.agent(spaces_of(envs))
    except ValueError as error:
        raise ValueError(f"the opponent in {path} does not fit this env: {error}") from None
    opponent.progress = 1.0
    return opponent


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Each task is played from all of `seeds`."""

    agent: Agent
    opponent: Opponent
    tasks: Tasks
    seeds: range
    max_steps: int = MAX_STEPS
    sample: bool = False
    video: str | os.PathLike[str] | None = None

    def run(self, envs: AsyncVectorEnv) -> dict[str, Any]:
        played = [self._play_task(envs, task) for task in range(len(self.tasks))]
        result = self._summarize([game for games in played for game in games])
        if len(played) > 1:
            result["tasks"] = {name: self._summarize(games) for name, games in zip(self.tasks.names, played)}
        return result

    def _play_task(self, envs: AsyncVectorEnv, task: int) -> list[tuple[Episode, int]]:
        """Each episode, with the agent's seat. The seeds are rounded up to the same number for each seat."""
        player = self.agent if self.sample else self.agent.greedy
        if self.opponent == SELF:
            return [(episode, 0) for episode in self._play(envs, player, self.seeds, task, seat=None)]
        seats = len(envs.agents)
        opponent = self._opposing_policy(envs)
        rounds = (len(self.seeds) + seats - 1) // seats
        by_seat = []
        for seat in range(seats):
            seeds = range(self.seeds.start + seat, self.seeds.start + rounds * seats, seats)
            match = Match(player, opponent, seat, seats, envs.single_action_space)
            by_seat.append(self._play(envs, match, seeds, task, seat))
        return [(by_seat[seat][number], seat) for number in range(rounds) for seat in range(seats)]

    def _opposing_policy(self, envs: AsyncVectorEnv) -> Policy:
        if isinstance(self.opponent, str):
            return RandomMoves(envs.single_action_space, self.seeds.start)
        self.opponent.reseed(self.seeds.start, 1)
        return self.opponent if self.sample else self.opponent.greedy

    def _play(
        self, envs: AsyncVectorEnv, policy: Policy, seeds: range, task: int, seat: int | None
    ) -> list[Episode]:
        video = None if self.video is None else Path(self.video)
        if video and len(self.tasks) > 1:
            video /= f"task{task}"
        if video and seat is not None:
            video /= f"seat{seat}"
        count = envs.num_envs // (len(envs.agents) or 1)
        return run_episodes(
            envs,
            policy,
            [(seed, None) for seed in seeds],
            indices=list(range(task, count, len(self.tasks))),
            max_steps=self.max_steps,
            mask_key=self.agent.parameters.mask_key,
            video=video,
        )

    def _summarize(self, games: list[tuple[Episode, int]]) -> dict[str, Any]:
        episodes, seats = zip(*games)
        if self.opponent == SELF:
            return scoring.summarize(episodes)
        return scoring.summarize(episodes, seats) | count_outcomes(episodes, seats)


def rank_of(result: dict[str, Any]) -> float:
    """The figure by which the best checkpoint is chosen."""
    if "win_rate" in result:
        return result["win_rate"] - result["loss_rate"]
    return result.get("env_return", result["mean_return"])

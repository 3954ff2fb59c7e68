"""The job of `run_episodes`: give each scenario to an env that is free, and follow it to its end."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecrt.acting.actor import Choice
from vecrt.acting.counting import EpisodeCounter
from vecrt.acting.episode import Episode, RowLog, Scenario
from vecrt.batching import events
from vecrt.batching.batch import Batch, row_numbers
from vecrt.batching.leaves import AnyValue
from vecrt.board import protocol
from vecrt.board.protocol import LANES
from vecrt.vector.base import Base
from vecrt.vector.queues import Payloads
from vecrt.vector.sources import AllAtOnce, Source
from vecrt.vector.video import Videos


@dataclass(frozen=True)
class Rules:
    envs: frozenset[int]  # Those that may play.
    max_steps: int | None
    records: bool
    skips_failures: bool  # An env that fails ends its episode with that error, and the others go on.
    on_episode: Callable[[Episode], Any]


@dataclass
class _Game:
    """One attempt at a scenario."""

    number: int
    logs: list[RowLog]
    has_begun: bool = False  # Its first step has been sent.
    returns: Any = None  # For each of its rows.
    length: int = 0
    terminated: bool = False
    is_over: bool = False
    error: BaseException | None = None


class EpisodesJob:
    """It is also the supervisor's `EpisodeKeeper`.

    Attributes:
        results: By the scenario's number.
    """

    def __init__(
        self, envs: Base, source: Source, scenarios: list[Scenario], rules: Rules, videos: Videos | None
    ) -> None:
        self.results: dict[int, Episode] = {}
        self.skips_failures = rules.skips_failures
        self._envs = envs
        self._source = source
        self._scenarios = scenarios
        self._rules = rules
        self._videos = videos
        self._dispatcher = envs._dispatcher
        self._count = self._dispatcher.count
        self._width = envs.num_envs // self._count  # The rows of one env.
        self._counter = EpisodeCounter(envs.num_envs, has_agents=False)
        self._unplayed = deque(range(len(scenarios)))
        self._games: dict[int, _Game] = {}  # By env.
        self._free: dict[int, None] = {}  # The envs that are with the caller, and have no game.
        self._suspected: set[int] = set()  # Scenarios of which one has crashed a worker with threads.

    @property
    def is_done(self) -> bool:
        return len(self.results) == len(self._scenarios)

    def start(self) -> None:
        """The first reset covers every env. Players that are left over borrow the first options."""
        payloads: Payloads = {}
        for env in range(self._count):
            if self._unplayed and env in self._rules.envs:
                payloads |= self._begin(env)
            else:
                payloads |= self._reset_payload(
                    env, (None, self._scenarios[0][1] if env in self._rules.envs else None)
                )
        self._dispatcher.send_all(protocol.RESET, payloads, renews_all=True)

    def _begin(self, env: int) -> Payloads:
        board = self._envs._board
        logs = [
            RowLog(board.layout, board.action_layout, self._rules.records, board.plan.takes_turns)
            for _ in range(self._width)
        ]
        game = self._games[env] = _Game(self._unplayed.popleft(), logs)
        return self._reset_payload(env, self._scenarios[game.number])

    def _reset_payload(self, env: int, scenario: Scenario) -> Payloads:
        seed, options = scenario
        return self._envs._note_seeds(self._envs._reset_payloads([env], [seed], [options]))

    def take(self, batch: Batch, masks: np.ndarray | None) -> np.ndarray:
        envs = row_numbers(self._dispatcher.envs_of(batch.rows)).tolist()
        self._envs._flags.add_agent_flags(batch)
        if self._rules.records and self._envs._device:
            batch.observations = self._envs._on_host(batch.observations)
        # Here an episode is the env's: it has all the agents' episodes, and lasts while any agent plays.
        is_step = np.repeat([env in self._games and self._games[env].has_begun for env in envs], self._width)
        is_step &= ~events.has(batch.events, events.LOST)
        env_events = np.where(is_step, 0, events.VOID).astype(np.uint8)
        self._counter.restart(row_numbers(batch.rows)[~is_step])
        never_ended = np.zeros(len(is_step), np.bool_)
        totals = self._counter.add(batch.rows, batch.rewards[None], never_ended[None], env_events[None])

        shown = {}
        for place, env in enumerate(envs):
            game, first = self._games.get(env), place * self._width
            if game is None:
                continue
            if game.error is not None:
                game.is_over = True
                if game.returns is None:
                    game.returns = np.zeros_like(totals.returns[0, : self._width])
            elif batch.events[first] & events.LOST:
                self._unplayed.appendleft(self._end(env).number)
            else:
                game.returns, game.length = (
                    totals.returns[0, first : first + self._width],
                    totals.lengths[0, first],
                )
                self._follow(game, batch, first)
                shown[env] = game.number
        if self._videos and shown:
            self._videos.add_frames(shown)
        for env in envs:
            if env in self._games and self._games[env].is_over:
                self._report(self._end(env))
            if env not in self._games and env in self._rules.envs:
                self._free[env] = None
        wanted = np.repeat([env in self._games for env in envs], self._width)
        if isinstance(self._envs._board.layout.space, AnyValue) and wanted.any():
            self._fill_blanks(batch, wanted)
        return wanted

    def _fill_blanks(self, batch: Batch, wanted: np.ndarray) -> None:
        """An env with no spaces shows None after a failure, which a policy could not take."""
        example = batch.observations[wanted.argmax()]
        batch.observations = tuple(
            example if value is None and not is_wanted else value
            for value, is_wanted in zip(batch.observations, wanted)
        )

    def _follow(self, game: _Game, batch: Batch, first: int) -> None:
        for position, log in enumerate(game.logs, first):
            log.add_result(batch, position, is_step=game.has_begun)
        if batch.events[first] & events.OVER:
            rows = slice(first, first + self._width)
            is_cut = self._width > 1 and batch.truncated[rows].any()
            game.is_over, game.terminated = True, bool(batch.terminated[rows].any() and not is_cut)
        elif game.length == self._rules.max_steps:
            game.is_over = True

    def _end(self, env: int) -> _Game:
        game = self._games.pop(env)
        if self._videos:
            self._videos.finish(game.number)
        return game

    def _report(self, game: _Game) -> None:
        by_row = [
            {"info": log.info, "last": log.last, "played": log.played, **log.recorded()} for log in game.logs
        ]
        if self._width == 1:
            fields, total = by_row[0], game.returns[0]
        else:
            fields, total = {name: [row[name] for row in by_row] for name in by_row[0]}, game.returns
        seed, options = self._scenarios[game.number]
        self._suspected.discard(game.number)
        self.results[game.number] = episode = Episode(
            total_reward=total.copy() if np.ndim(total) else float(total),
            length=int(game.length),
            terminated=game.terminated,
            seed=seed,
            options=options,
            error=game.error,
            **fields,
        )
        self._rules.on_episode(episode)

    def give(self, batch: Batch, choice: Choice | None, wanted: np.ndarray | None) -> None:
        self._source.check_undisturbed()
        if self.is_done:
            return
        tasks = np.full(self._count, protocol.PAUSE, np.uint8)
        payloads: Payloads = {}
        if choice is not None:
            sent = self._dispatcher.put_actions(choice.actions, batch.rows, len(batch.events))
            for place, env in enumerate(row_numbers(self._dispatcher.envs_of(batch.rows)).tolist()):
                if game := self._games.get(env):
                    game.has_begun = True
                    tasks[env] = protocol.STEP_ONLY
                    if env in sent:
                        payloads[env] = sent[env]
                    for position, log in enumerate(game.logs, place * self._width):
                        log.add_action(batch, choice.leaves, position)
        for env in self._envs_to_fill():
            del self._free[env]
            tasks[env] = protocol.RESET
            payloads |= self._begin(env)
        if isinstance(self._source, AllAtOnce):
            self._source.give(slice(0, self._count), tasks, payloads)
        elif len(moving := np.flatnonzero(tasks != protocol.PAUSE)):
            self._source.give(moving, tasks[moving], payloads)

    def _envs_to_fill(self) -> Iterator[int]:
        """Each gets the next scenario before the one after it is chosen."""
        if not self._unplayed:
            return
        supervisor = self._envs._supervisor
        # A worker that is due for recycling gets no new scenario until it has finished all that it has.
        draining = {x for x in range(len(supervisor.spans)) if supervisor.is_due(x) and self._scenarios_in(x)}
        for env in list(self._free):
            worker = self._envs._lane_of[env] // LANES
            if self._unplayed and worker not in draining and not self._would_join_suspect(worker):
                yield env

    def _scenarios_in(self, worker: int) -> set[int]:
        span = self._envs._supervisor.spans[worker]
        return {game.number for env, game in self._games.items() if env in span}

    def _would_join_suspect(self, worker: int) -> bool:
        """A suspected scenario is played alone in its worker, which shows whether it is the one."""
        if not self._suspected:
            return False
        playing = self._scenarios_in(worker)
        return bool(playing) and not self._suspected.isdisjoint({*playing, self._unplayed[0]})

    def has_episode_running(self, envs: range) -> bool:
        return any(game.has_begun for env, game in self._games.items() if env in envs)

    def note_sent(self, envs: Sequence[int]) -> None:
        """A game that is lost before its first step just starts again."""

    def skip_failed(self, suspects: Sequence[int], error: BaseException) -> None:
        games = [self._games[env] for env in suspects if env in self._games]
        if len(suspects) > 1:
            self._suspected.update(game.number for game in games)
        elif games:
            games[0].error = error

    def report(self, envs: Sequence[int], error: BaseException) -> None:
        for env in envs:
            if env in self._games:
                number = self._games[env].number
                seed, options = self._scenarios[number]
                error.add_note(
                    f"Env {env} was playing episodes[{number}]: seed={seed}, options={options!r:.500}"
                )
            elif len(envs) == 1 and not self.results:
                error.add_note(
                    f"Env {env} had no episode, and the options of the first: {self._scenarios[0][1]!r:.500}"
                )

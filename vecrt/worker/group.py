"""Several envs, stepped one after another into their rows of a board. This is the only autoreset code."""

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt.batching import pickling
from vecrt.batching.columns import Encoder
from vecrt.batching.layout import Row
from vecrt.batching.records import InfoWriter
from vecrt.sensing.in_place import InPlaceEnv, blank, find_in_place
from vecrt.worker.board import Board
from vecrt.worker.factories import Factory
from vecrt.worker.progress import BUILD, OBSERVE, RESET, STEP, Progress
from vecrt.worker.protocol import Replacement, Reset
from vecrt.worker.stopwatch import Stopwatch

_RUNNING, _FLAGGED, _ENDED, _LOST = range(4)  # `_FLAGGED` runs, but its last step's flags are still set.

Inputs = Sequence[Any] | np.ndarray
Task = tuple[int, Row, Any]  # An env's index in the group, the row to fill, and its action or `Reset`.


class Group:
    """The envs of one worker. Indices count from the group's first env.

    An env's exception stops the work at that env; `rebuild` and `resume` take it up from there.
    """

    def __init__(self, span: range, factories: Sequence[Factory], progress: Progress) -> None:
        self.span = span
        self.envs: list[Any] = [None] * len(span)
        self._factories = factories
        self._progress = progress
        self._all = range(len(span))
        self._states = [_RUNNING] * len(span)
        self._in_place: dict[int, InPlaceEnv] = {}
        self._unbuilt: dict[int, Replacement] = {}
        self._replaced: dict[int, Replacement] = {}
        self._seeds: dict[int, int | None] = {}
        self._blank: set[int] = set()  # Rebuilt in mid-run, and not called since.
        self._infos = InfoWriter()
        self._resume: Callable[[], list[Any]] | None = None

    def build(self, index: int) -> None:
        self._progress.mark(BUILD, index)
        env = self._factories[index]()
        if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
            raise TypeError(f"the factory must return a gymnasium.Env with its spaces set, got {env!r:.80}")
        self.envs[index] = env
        self._in_place.pop(index, None)
        if (inner := find_in_place(env)) is not None:
            self._in_place[index] = inner

    def attach(self, board: Board) -> None:
        """Address each env's row in each slot, once."""
        self._board = board
        self._layout = layout = board.layout
        self._mode = board.plan.autoreset_mode
        rows = board.rows(self.span)
        # Memory views take one number several times as fast as arrays do.
        self._rewards: Any = board.rewards[rows].data
        self._watch = Stopwatch(board.seconds[rows])
        self._terminated, self._truncated = board.terminated[rows].data, board.truncated[rows].data
        self._cells: list[list[list[Any]]] = [[[None] for _ in layout.ragged] for _ in self._all]
        self._rows = [
            [layout.row(arrays, rows.start + index, self._cells[index]) for index in self._all]
            for arrays in board.slots
        ]

    def step(self, actions: Inputs, slot: int) -> list[Any]:
        """Step every env. Returns the message for what does not fit on the board, if there is any."""
        return self._run(self._step, self._all, self._rows[slot], actions)

    def step_some(self, indices: list[int], slots: list[int], actions: Inputs) -> list[Any]:
        rows = [self._rows[slot][index] for index, slot in zip(indices, slots)]
        return self._run(self._step, indices, rows, actions)

    def reset(self, resets: dict[int, Reset], slot: int, previous: int) -> list[Any]:
        """Reset the envs in `resets`; the others carry their observations over from the slot `previous`."""
        rows = self._rows[slot]
        for index in self._all:
            if index in resets:
                continue
            if self._states[index] == _LOST:
                self._layout.write(rows[index], self._replaced[index].observation)
                continue
            for new, old in zip(rows[index], self._rows[previous][index]):
                if type(new) is np.ndarray:
                    new[...] = old
        return self._run(self._reset, self._all, rows, [resets.get(index) for index in self._all])

    def _run(
        self,
        loop: Callable[[Iterator[Task]], None],
        indices: Sequence[int],
        rows: Sequence[Row],
        inputs: Inputs,
        tasks: Iterator[Task] | None = None,
    ) -> list[Any]:
        if tasks is None:
            tasks = zip(indices, rows, inputs)
            self._infos.records.clear()
        self._resume = None
        if self._in_place:
            self._aim(indices, rows)
        try:
            loop(tasks)
        except BaseException:
            index = self._progress.cells[1]
            self._infos.discard(index)
            position = indices.index(index)
            rest = itertools.islice(zip(indices, rows, inputs), position, None)
            self._resume = functools.partial(self._run, loop, indices, rows, inputs, rest)
            raise
        finally:
            if self._in_place:
                for env in self._in_place.values():
                    env._vecrt_target = None
        return self._report(indices) if self._infos.records or self._layout.ragged else []

    def _aim(self, indices: Sequence[int], rows: Sequence[Row]) -> None:
        for index, row in zip(indices, rows):
            if index in self._in_place:
                arrays = [part for part in row if type(part) is np.ndarray]
                self._in_place[index]._vecrt_target = blank(self._layout, arrays)

    def _step(self, tasks: Iterator[Task]) -> None:
        envs, states, write, rewards = self.envs, self._states, self._layout.write, self._rewards
        progress, first, add_info = self._progress.cells, self.span.start, self._infos.add
        progress[0] = STEP
        lap = self._watch.start()
        for index, row, action in tasks:
            progress[1] = index
            if states[index]:
                observation, reward, terminated, truncated, info = self._after_end(index, action)
            else:
                observation, reward, terminated, truncated, info = envs[index].step(action)
            try:
                rewards[index] = reward
            except TypeError:
                rewards[index] = _as_number(reward)
            if terminated or truncated:  # Flags are written only when they change.
                self._terminated[index], self._truncated[index] = terminated, truncated
                states[index] = _ENDED
                if self._mode is AutoresetMode.SAME_STEP:
                    states[index] = _FLAGGED
                    add_info(first + index, {"final_obs": observation, "final_info": info})
                    observation, info = self._reset_env(index)
            if info:
                add_info(first + index, info)
            write(row, observation)
            if lap:
                lap(index)
        self._watch.stop()

    def _after_end(self, index: int, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        state, self._states[index] = self._states[index], _RUNNING
        self._terminated[index] = self._truncated[index] = False
        if state == _FLAGGED:
            return self.envs[index].step(action)
        if state == _LOST:
            self._infos.add(self.span[index], {"restarted": True})
            return self._replaced.pop(index).observation, 0.0, False, True, {}
        observation, info = self._reset_env(index)
        return observation, 0.0, False, False, info

    def _reset_env(self, index: int) -> tuple[Any, Any]:
        self._progress.cells[0] = RESET
        env = self.envs[index]
        observation, info = env.reset(seed=self._seeds.pop(index)) if index in self._seeds else env.reset()
        self._progress.cells[0] = STEP
        return observation, info

    def _reset(self, tasks: Iterator[Task]) -> None:
        self._watch.start(each=True)
        for index, row, reset in tasks:
            if reset is None:
                continue
            seed, pickled = reset
            self._progress.mark(RESET, index)
            derived = self._seeds.pop(index, None)
            # Each env gets options of its own, as it would in a process of its own.
            options = None if pickled is None else pickling.loads(pickled)
            observation, info = self.envs[index].reset(
                seed=derived if seed is None else seed, options=options
            )
            self._states[index] = _RUNNING
            self._rewards[index], self._terminated[index], self._truncated[index] = 0.0, False, False
            if self._replaced.pop(index, None) is not None:
                self._infos.add(self.span[index], {"restarted": True})
            if info:
                self._infos.add(self.span[index], info)
            self._layout.write(row, observation)
            self._watch.lap(index)

    def _report(self, indices: Sequence[int]) -> list[Any]:
        encoder = Encoder()
        columns = []
        for position, codec in enumerate(self._board.codecs):
            values = [self._cells[index][position][0] for index in indices]
            try:
                columns.append(codec.encode(values, encoder))
            except Exception:
                for index, value in zip(indices, values):  # Find the env that is at fault.
                    self._progress.mark(OBSERVE, index)
                    codec.encode([value], Encoder())
                raise
        return encoder.finish((columns, self._infos.finish()))

    def rebuild(self, replacements: dict[int, Replacement]) -> None:
        """Replace envs. The next step of each reports the loss, and its next reset takes the new seed."""
        self._unbuilt.update(replacements)
        for index, replacement in list(self._unbuilt.items()):
            self._progress.mark(BUILD, index)
            old, self.envs[index] = self.envs[index], None
            if old is not None:
                with contextlib.suppress(Exception):  # It has failed already, and that error was reported.
                    old.close()
            self.build(index)
            for name, value in replacement.attributes.items():
                self.envs[index].set_wrapper_attr(name, pickling.loads(value))
            self._states[index] = _FLAGGED if replacement.observation is None else _LOST
            self._replaced[index] = replacement
            self._seeds[index] = replacement.seed
            if replacement.observation is not None:
                self._blank.add(index)
            del self._unbuilt[index]

    def for_call(self, index: int) -> Any:
        """Return an env. A rebuilt one is reset first, since `render` and the like need an episode."""
        if index in self._blank and index in self._seeds:
            self.envs[index].reset(seed=self._seeds[index])  # Its autoreset repeats this one.
        self._blank.discard(index)
        return self.envs[index]

    def resume(self) -> list[Any] | None:
        """Finish the step or reset that an exception stopped. Returns None if there is none."""
        return self._resume() if self._resume else None

    def close(self) -> None:
        for env in self.envs:
            try:
                if env is not None:
                    env.close()
            except Exception:
                traceback.print_exc()  # The other envs must still be closed.
        self.envs = []
        self._resume = None


def _as_number(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"reward: expected one number, got {reward!r:.80}")
    return float(array.item())

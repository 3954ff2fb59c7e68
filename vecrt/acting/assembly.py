"""From a finished recording to a `Rollout`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecrt.acting import turns
from vecrt.acting.counting import EpisodeCounter
from vecrt.acting.recording import Key, Piece, Recording
from vecrt.acting.rolling import RolloutSpec
from vecrt.acting.state import Carried
from vecrt.batching import arrays, events
from vecrt.batching.concatenation import join_leaf, take_leaf
from vecrt.batching.rollouts import Rollout

_CHUNK_BYTES = 1 << 22


def side_by_side(
    spec: RolloutSpec, shares: Sequence[Recording], release: Callable[[int, np.ndarray], None]
) -> Recording:
    """Join the recordings of neighbouring rows.

    A large one is copied in chunks, and `release(share, chunk)` is called after each. So the shares and their
    copy together never take much more memory than one of the two.
    """
    edges = np.cumsum([0, *[share.size for share in shares]]).tolist()
    whole = spec.new_recording(edges[-1])
    for share, first_row in zip(shares, edges):
        # In a turn-based game, a share in which no agent had a turn has no extras.
        if share.columns.keys() != shares[0].columns.keys() and not spec.takes_turns:
            raise ValueError("the policy must return the same extras for all rows")
        for key, column in share.columns.items():
            whole.column_for(key, column[0, :0])
        whole.pieces += [piece._replace(rows=piece.rows + first_row) for piece in share.pieces]
    length = spec.steps + 1
    for key, column in whole.columns.items():
        chunk_steps = max(1, _CHUNK_BYTES // max(1, column[0].nbytes))
        for start in range(0, length, chunk_steps):
            steps = slice(start, min(start + chunk_steps, length))
            for number, share in enumerate(shares):
                if key not in share.columns:
                    continue
                chunk = share.columns[key][steps]
                column[steps, edges[number] : edges[number + 1]] = chunk
                if chunk_steps < length:
                    release(number, chunk)
    return whole


def assemble(
    spec: RolloutSpec,
    recording: Recording,
    counter: EpisodeCounter,
    first_state: Any,
    before: Carried,
    after: Carried,
) -> Rollout:
    """This also counts the rollout's episodes. The recording's arrays are used as they are.

    `before` and `after` are what the call began with, and what it leaves to the next.
    """
    steps, size, columns = recording.steps, recording.size, recording.columns
    pieces: dict[Key, list[Piece]] = defaultdict(list)
    for piece in recording.pieces:
        pieces[piece.key].append(piece)

    # These have the times 0 to T. Time 0 is no step, but it shows which rows stand at an episode's start.
    row_events = columns[("events",)]
    rewards = columns[("rewards",)]
    terminated = columns[("terminated",)]
    truncated = columns[("truncated",)]
    rewards[0] = terminated[0] = truncated[0] = 0
    row_events[0] = (row_events[0] & events.LASTING) | events.VOID
    ended = terminated | truncated
    totals = counter.add(slice(0, size), rewards, ended, row_events)

    # Under same-step autoreset, an episode's final observation is kept apart from those of the times 0 to T.
    has_final = ended[1:] & spec.resets_at_once
    finals = int(has_final.sum())
    _check_finals(spec, pieces, finals)

    observations = [
        _with_finals(recording, pieces, ("observations", leaf), ("final observations", leaf), finals)
        for leaf in range(len(spec.layout.leaves))
    ]
    masks = None
    if ("masks",) in columns:
        masks = _with_finals(recording, pieces, ("masks",), ("final masks",), finals)
    actions = [
        _by_step(recording, pieces, ("actions", leaf)) for leaf in range(len(spec.action_layout.leaves))
    ]
    extra_keys = [key for key in (*columns, *pieces) if key[0] == "extras"]
    extras = {key[1]: _by_step(recording, pieces, key) for key in extra_keys}
    _, episode_rows = np.nonzero(totals.is_complete)

    rollout = Rollout(
        observations=spec.layout.build(observations),
        masks=masks,
        next_rows=_next_rows(has_final, finals),
        actions=spec.action_layout.build(actions),
        rewards=rewards[1:],
        terminated=terminated[1:],
        truncated=truncated[1:],
        valid=~events.has(row_events[1:], events.VOID),
        episode_returns=totals.returns[totals.is_complete],
        episode_lengths=totals.lengths[totals.is_complete],
        episode_rows=episode_rows,
        starts=events.starts(row_events[:steps]),
        first_state=first_state,
        extras=extras,
        infos=_infos(spec.info_keys, pieces, steps, size),
    )
    if spec.takes_turns:
        rollout, after.open_turns = turns.from_turn_to_turn(spec, rollout, row_events, before)
    return rollout


def _check_finals(spec: RolloutSpec, pieces: dict[Key, list[Piece]], finals: int) -> None:
    if not spec.layout.leaves:
        return
    recorded = sum(len(piece.rows) for piece in pieces["final observations", 0])
    if recorded != finals:
        raise ValueError(
            "under same-step autoreset, a rollout needs infos['final_obs'] of each row that ends"
        )


def _with_finals(
    recording: Recording, pieces: dict[Key, list[Piece]], key: Key, final_key: Key, finals: int
) -> Any:
    """One batch with the values under `key` of the times 0 to T, and then those under `final_key`."""
    final_values = _in_order(pieces[final_key], recording.size) if finals else None
    if key in recording.columns:
        return _flattened(recording.columns[key], recording.steps + 1, final_values)
    values = _in_order(pieces[key], recording.size)
    return values if final_values is None else join_leaf([values, final_values])


def _by_step(recording: Recording, pieces: dict[Key, list[Piece]], key: Key) -> Any:
    """The values under `key`, as an array of (T, N, ...)."""
    if key in recording.columns:
        values = recording.columns[key]
    else:
        values, _ = _spread(pieces[key], recording.steps, recording.size)
    return values[: recording.steps]


def _next_rows(has_final: np.ndarray, finals: int) -> np.ndarray:
    """The observation that each step led to. The `finals` final ones follow those of the times 0 to T."""
    steps, size = has_final.shape
    first_final = (steps + 1) * size
    next_rows = np.arange(size, first_final).reshape(steps, size)
    next_rows[has_final] = first_final + np.arange(finals)
    return next_rows


def _flattened(column: Any, length: int, finals: np.ndarray | None) -> Any:
    """The first `length` steps of a column as one batch, followed by `finals`."""
    flat = column.reshape(len(column) * column.shape[1], *column.shape[2:])
    used = length * column.shape[1]
    if finals is None:
        return flat[:used]
    if used + len(finals) > len(flat):
        return arrays.concatenated(flat[:used], arrays.converted_like(finals, flat))
    flat[used : used + len(finals)] = arrays.converted_like(finals, flat)
    return flat[: used + len(finals)]


def _in_order(pieces: Sequence[Piece], size: int) -> Any:
    """Join pieces of one leaf into a batch, by step and then by row."""
    places = np.concatenate([piece.steps * size + piece.rows for piece in pieces])
    joined = join_leaf([piece.values for piece in pieces])
    return joined if (np.diff(places) > 0).all() else take_leaf(joined, places.argsort())


def _spread(pieces: Sequence[Piece], steps: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the values as an array of (steps + 1, size, ...), and a mask of those that were given."""
    given = np.zeros((steps + 1, size), np.bool_)
    shapes = {piece.values.shape[1:] for piece in pieces} or {()}
    is_numeric = len(shapes) == 1 and all(piece.values.dtype.kind in "biufc" for piece in pieces)
    if is_numeric:
        dtype = np.result_type(*{piece.values.dtype for piece in pieces}) if pieces else np.float64
        spread = np.zeros((*given.shape, *shapes.pop()), dtype)
    else:
        spread = np.full(given.shape, None, object)
    for piece in pieces:
        values = piece.values if is_numeric else np.fromiter(piece.values, object, len(piece.rows))
        spread[piece.steps, piece.rows] = values
        given[piece.steps, piece.rows] = True
    return spread, given


def _infos(keys: Sequence[str], pieces: dict[Key, list[Piece]], steps: int, size: int) -> dict[Any, Any]:
    """In Gymnasium's layout, with (T, N) in place of (N,). A key that never came has zeros."""
    paths = [path for path in pieces if path[0] == "infos"]
    paths += [("infos", key) for key in keys if not any(path[1] == key for path in paths)]
    infos: dict[Any, Any] = {}
    for path in paths:
        values, given = _spread(pieces[path], steps, size)
        level = infos
        for key in path[1:-1]:
            level[f"_{key}"] = level.get(f"_{key}", False) | given[1:]
            level = level.setdefault(key, {})
        name = path[-1]
        level[name] = values[1:]
        level[f"_{name}"] = given[1:]
    return infos

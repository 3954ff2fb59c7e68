"""Reading the states that vecrt 0.2 took, as in a run folder."""

import io
import pickle
from typing import Any

import numpy as np

from vecrt.batching import events
from vecrt.board.board import Rows
from vecrt.worker.record import EnvState
from vecrt.worker.snapshots import contents, physics, saving, surfaces


def restore(layers: list[Any], data: bytes) -> tuple[Rows, dict[str, Any]]:
    """Such a state has one pickle for each layer: its attributes, and its own or its simulator's state."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return layers[place]

        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("vecrt.worker.board", "Rows"):  # Where vecrt 0.2 had this class.
                return Rows
            return super().find_class(module, name)

    unpickler = Unpickler(io.BytesIO(data))
    states = [unpickler.load() for _ in layers]
    rows, fields = unpickler.load()
    for layer, (attributes, own) in zip(layers, states):
        if contents.has_hooks(layer):
            layer.restore_state(own)
            vars(layer).update(attributes)
            continue
        kept = {name: value for name, value in vars(layer).items() if _was_left_out(name, value)}
        vars(layer).clear()
        vars(layer).update(kept | attributes)
        if physics.is_simulation(own):
            physics.restore(layer.data, own)
        elif own is not None:
            layer.ale.restoreState(own)
    return rows, _fields(rows, *fields)


def _was_left_out(name: str, value: Any) -> bool:
    is_window = saving.is_handle(value) or surfaces.is_surface(value)
    return is_window or name in ("model", "data", "mujoco_renderer", "ale")


def _fields(
    rows: Rows, ended: bool, last: Rows | None, restarted: Any, seed: int | None, is_blank: bool
) -> dict[str, Any]:
    """The fields of the env's record. This also gives `rows` its events."""
    columns = rows.columns
    has_agent_rows = "alive" in columns and "agent terminated" not in columns
    idle = ~columns["alive"] if has_agent_rows else columns["ended"]
    columns["events"] = idle * np.uint8(events.LASTING)
    if ended:
        state = EnvState.ENDED
    elif last is None:
        state = EnvState.RUNNING
    else:
        state = EnvState.LOST
    return {
        "state": state,
        "last": None if last is None else rows,
        "finished": None,
        "restarted": None if restarted is False else np.broadcast_to(restarted, idle.shape),
        "seed": seed,
        "is_blank": is_blank,
        "infos": (),
    }

"""Saving an env with its wrappers, and putting that state into another env of its kind."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from vecrt.batching import events, pickling, records
from vecrt.batching.leaves import children
from vecrt.board.board import Rows
from vecrt.worker.kinds import Single, layers
from vecrt.worker.record import EnvState, Record

_HOOKS = "give it the methods `snapshot_state()` and `restore_state(state)`"
_PYGAME_HANDLES = ("Surface", "Clock", "Font", "Window", "Sound", "Channel")
_RECORDED = ("state", "last", "finished", "restarted", "seed", "is_blank")


class Snapshot(NamedTuple):
    """One env's state. It fits the envs that have the same `signature`."""

    signature: str
    data: bytes

    def __repr__(self) -> str:
        return f"Snapshot({self.signature}, {len(self.data)} bytes)"


def signature(kind: Single) -> str:
    chain = layers(kind.env)
    names = "<".join(type(layer).__name__ for layer in chain)
    game = f"({vars(chain[-1]).get('_game')})" if _simulator(chain[-1]) == "AtariEnv" else ""
    return f"{names}{game}, {kind.size} x {_form(kind.observation_space)} to {_form(kind.action_space)}"


def _form(space: Any) -> str:
    """Without the bounds of a Box, which may differ between the envs of one vector env."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return f"({', '.join(f'{key}: {_form(part)}' for key, part in children(space))})"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return repr(space)
    return f"{type(space).__name__}{space.shape or ''} {space.dtype or ''}".strip()


class _Pickler(pickling.Pickler):
    """A reference to the env or one of its wrappers comes back as the one in the same place."""

    def __init__(self, file: io.BytesIO, chain: list[Any]) -> None:
        super().__init__(file)
        self._places = {id(layer): place for place, layer in enumerate(chain)}

    def persistent_id(self, value: Any) -> int | None:
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):
            raise TypeError(f"it holds a {type(value).__name__}, which would come back as a new one")
        return super().reducer_override(value)


def take(record: Record, rows: Rows) -> Snapshot:
    chain, file = layers(record.kind.env), io.BytesIO()
    pickler = _Pickler(file, chain)
    for layer in chain:
        try:
            pickler.dump(_state_of(layer))
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"cannot take a snapshot of {type(layer).__name__}, as {error}: {_HOOKS}"
            ) from error
    fields = {name: getattr(record, name) for name in _RECORDED}
    pickler.dump((rows, fields | {"infos": records.renumbered(record.infos, -record.row)}))
    return Snapshot(signature(record.kind), file.getvalue())


def restore(record: Record, data: bytes) -> Rows:
    """Returns the env's last results at the time of the snapshot."""
    chain = layers(record.kind.env)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return chain[place]

        def find_class(self, module: str, name: str) -> Any:
            is_rows_of_0_2 = (module, name) == ("vecrt.worker.board", "Rows")
            return Rows if is_rows_of_0_2 else super().find_class(module, name)

    unpickler = Unpickler(io.BytesIO(data))
    states, (rows, fields) = [unpickler.load() for _ in chain], unpickler.load()
    for layer, state in zip(chain, states):
        _put_state(layer, state)
    if isinstance(fields, list):
        fields = _migrated(rows, *fields)
    for name in _RECORDED:
        setattr(record, name, fields[name])
    record.infos = records.renumbered(fields["infos"], record.row)
    record.direct = record.direct_reset = record.kind.known_step = None
    return rows


def _migrated(
    rows: Rows, ended: bool, last: Rows | None, restarted: Any, seed: int | None, is_blank: bool
) -> dict[str, Any]:
    """The fields of a state that vecrt 0.2 stored, as in a run folder. This also gives `rows` its events."""
    columns = rows.columns
    has_agent_rows = "alive" in columns and "agent terminated" not in columns
    idle = ~columns["alive"] if has_agent_rows else columns["ended"]
    columns["events"] = idle * np.uint8(events.LASTING)
    state = EnvState.RUNNING if last is None else EnvState.LOST
    return {
        "state": EnvState.ENDED if ended else state,
        "last": None if last is None else rows,
        "finished": None,
        "restarted": None if restarted is False else np.broadcast_to(restarted, idle.shape),
        "seed": seed,
        "is_blank": is_blank,
        "infos": (),
    }


def _has_hooks(layer: Any) -> bool:
    return hasattr(type(layer), "snapshot_state") and hasattr(type(layer), "restore_state")


def _simulator(layer: Any) -> str | None:
    names = {base.__name__ for base in type(layer).__mro__}
    return next((name for name in ("MujocoEnv", "AtariEnv") if name in names), None)


def _stays(layer: Any, name: str) -> bool:
    """Whether an attribute is a window or a simulator's handle, which each env keeps for itself."""
    handles = {"MujocoEnv": ("model", "data", "mujoco_renderer"), "AtariEnv": ("ale",)}
    kind = type(vars(layer)[name])
    is_window = kind.__module__.startswith("pygame") and kind.__name__ in _PYGAME_HANDLES
    return is_window or name in handles.get(_simulator(layer) or "", ())


def _state_of(layer: Any) -> tuple[dict[str, Any], Any]:
    """Its attributes, and its own or its simulator's state."""
    if _has_hooks(layer):
        names = ("_np_random", "_np_random_seed")
        return {name: vars(layer)[name] for name in names if name in vars(layer)}, layer.snapshot_state()
    simulator = _simulator(layer)
    if isinstance(layer, EzPickle) and not simulator:
        raise TypeError("it is an EzPickle env, whose pickle is a new env")
    if any(vars(base).get("__slots__") for base in type(layer).__mro__):
        raise TypeError("it keeps state in __slots__")
    attributes = {name: value for name, value in vars(layer).items() if not _stays(layer, name)}
    if simulator == "AtariEnv":
        return attributes, layer.ale.cloneState(include_rng=True)
    # The whole of MuJoCo's data, with its model: envs such as Ant read positions that the last step derived.
    return attributes, layer.data if simulator else None


def _put_state(layer: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, own = state
    if _has_hooks(layer):
        layer.restore_state(own)
        vars(layer).update(attributes)
        return
    kept = {name: value for name, value in vars(layer).items() if _stays(layer, name)}
    vars(layer).clear()
    vars(layer).update(attributes | kept)
    if _simulator(layer) == "AtariEnv":
        layer.ale.restoreState(own)
    elif _simulator(layer):
        import mujoco

        # In place, since the data and the renderer point at the model. Envs may randomize it.
        for target, source in (layer.model, own.model), (layer.model.opt, own.model.opt):
            _copy_numbers(target, source)
        mujoco.mj_copyData(layer.data, layer.model, own)


def _copy_numbers(target: Any, source: Any) -> None:
    for name, field in vars(type(source)).items():
        value = getattr(source, name) if isinstance(field, property) else None
        if isinstance(value, np.ndarray) and value.size and value.flags.writeable:
            if value.shape != (own := getattr(target, name)).shape:
                raise ValueError(
                    f"this state is of another MuJoCo model: its {name} has the shape {value.shape}"
                )
            own[...] = value
        elif isinstance(value, int | float) and field.fset:
            setattr(target, name, value)

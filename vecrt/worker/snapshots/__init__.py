"""Saving an env with its wrappers, and putting that state into another env of its kind.

The wrappers and the env are its *layers*. They stay the same objects, and get the saved attributes.
"""

import pickle
import threading
from typing import Any, NamedTuple

from gymnasium import spaces

from vecrt.batching import pickling, records
from vecrt.batching.leaves import children
from vecrt.board.board import Rows
from vecrt.worker.kinds import Kind, layers
from vecrt.worker.record import Record
from vecrt.worker.snapshots import contents, loading, migrations, paths, saving
from vecrt.worker.snapshots.outside import Outsides
from vecrt.worker.surroundings import Surroundings

_FORMAT = b"2"  # The first byte of the data. Snapshots of vecrt 0.2 start as any pickle does.
# The fields of a `Record` that a snapshot holds, by the keys that stored snapshots have for them.
_RECORDED = {
    "state": "state",
    "last": "last",
    "finished": "owed_result",
    "restarted": "restarted",
    "seed": "seed",
    "is_blank": "is_blank",
}
_BESIDE_HOOKS = ("_np_random", "_np_random_seed")


class Snapshot(NamedTuple):
    """One env's state. It fits the envs that have the same `signature`.

    `attributes` has what `set_attr` had given the env, pickled, unless hooks decide what a restore undoes.
    """

    signature: str
    data: bytes
    attributes: dict[str, bytes] | None = None

    def __repr__(self) -> str:
        return f"Snapshot({self.signature}, {len(self.data)} bytes)"


def signature(kind: Kind) -> str:
    chain = layers(kind.env)
    names = "<".join(type(layer).__name__ for layer in chain)
    is_atari = any(base.__name__ == "AtariEnv" for base in type(chain[-1]).__mro__)
    game = f"({vars(chain[-1]).get('_game')})" if is_atari else ""
    return f"{names}{game}, {kind.size} x {_form(kind.observation_space)} to {_form(kind.action_space)}"


def _form(space: Any) -> str:
    """Without the bounds of a Box, which may differ between the envs of one vector env."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return f"({', '.join(f'{key}: {_form(part)}' for key, part in children(space))})"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return repr(space)
    return f"{type(space).__name__}{space.shape or ''} {space.dtype or ''}".strip()


class Snapshots:
    """Takes and restores the snapshots of one worker's envs. Enter the env's `surroundings` first."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._outsides = Outsides()
        self._factories: dict[int, Any] = {}
        self._lock = threading.RLock()  # Envs on threads share their constants.

    def note_built(self, record: Record, factory: Any) -> None:
        self._factories[record.index] = factory
        with self._lock:
            self._outsides.note_built(layers(record.kind.env))

    def take(self, record: Record, rows: Rows) -> Snapshot:
        with self._lock:
            return self._take(record, rows)

    def _take(self, record: Record, rows: Rows) -> Snapshot:
        chain = layers(record.kind.env)
        hooked = {place: layer for place, layer in enumerate(chain) if contents.has_hooks(layer)}
        by_hooks = {
            place: self._save(record, chain, layer.snapshot_state(), layer) for place, layer in hooked.items()
        }
        states = [_state_of(layer, has_hooks=place in hooked) for place, layer in enumerate(chain)]
        fields = {key: getattr(record, name) for key, name in _RECORDED.items()}
        fields["infos"] = records.renumbered(record.infos, -record.row)
        classes = [(type(layer).__module__, type(layer).__qualname__) for layer in chain]
        saved_states = self._save(record, chain, states)
        surroundings = self._surroundings.save()
        parts = classes, by_hooks, saved_states, surroundings, rows, fields
        return Snapshot(
            signature=signature(record.kind),
            data=_FORMAT + pickling.dumps_reply(parts),
            attributes=None if hooked else {},
        )

    def _save(self, record: Record, chain: list[Any], value: Any, hooked: Any = None) -> bytes:
        """`value` is from the hook of the layer `hooked`, or else the states of all layers."""
        factory = self._factories[record.index]
        saver = saving.Saver(chain, factory, self._outsides.of(chain, factory), is_in_place=hooked is None)
        if hooked is None:
            saver.hooked = _held_by_hooks(chain)
        try:
            return saver.save(value)
        except Exception as error:
            if hooked is not None:
                raise TypeError(
                    f"cannot pickle what {type(hooked).__name__}.snapshot_state returns: {error}"
                ) from error
            name = saver.search.name(getattr(error, "culprit", saver.last)) or type(chain[-1]).__name__
            raise _refusal(name, str(error)) from error

    def restore(self, record: Record, data: bytes) -> Rows:
        """Returns the env's last results at the time of the snapshot."""
        with self._lock:
            return self._restore(record, data)

    def _restore(self, record: Record, data: bytes) -> Rows:
        chain = layers(record.kind.env)
        if data.startswith(_FORMAT):
            classes, by_hooks, states, surroundings, rows, fields = pickle.loads(memoryview(data)[1:])
            _put_classes(chain, classes)
            self._put_states(chain, self._factories[record.index], by_hooks, states)
            self._surroundings.restore(surroundings)
        else:
            rows, fields = migrations.restore(chain, data)
        for key, name in _RECORDED.items():
            setattr(record, name, fields[key])
        record.infos = records.renumbered(fields["infos"], record.row)
        record.direct = record.direct_reset = record.kind.known_step = None
        return rows

    @staticmethod
    def _put_states(chain: list[Any], factory: Any, by_hooks: dict[int, bytes], states: bytes) -> None:
        for place, data in by_hooks.items():  # First, since the other layers may refer to what they restore.
            loading.call_hook(chain[place], data, chain, factory)
        loader = loading.Loader(states, chain, factory)
        loaded = loader.load()
        loader.apply_changes()
        for place, (layer, (variables, slots)) in enumerate(zip(chain, loaded)):
            if place in by_hooks:
                vars(layer).update(variables)
                continue
            # A window that was opened since stays open.
            handles = {
                name: value
                for name, value in vars(layer).items()
                if variables.get(name) is None and saving.is_handle(value)
            }
            contents.put(layer, (variables | handles, slots))


def _put_classes(chain: list[Any], names: list[tuple[str, str]]) -> None:
    """An env may have changed its own class, as a state machine does."""
    for layer, (module, name) in zip(chain, names):
        if type(layer).__name__ != name.rpartition(".")[2]:
            bases = [base for base in type(layer).__mro__ if base.__qualname__ == name]
            found = loading.find_by_name(module, name) or next(iter(bases), None)
            if not found:
                raise ValueError(
                    f"this is a state of {name}, but the env has become a {type(layer).__name__}"
                )
            layer.__class__ = found


def _state_of(layer: Any, has_hooks: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    if has_hooks:
        return {name: vars(layer)[name] for name in _BESIDE_HOOKS if name in vars(layer)}, {}
    if contents.has_native_state(type(layer)):
        raise _refusal(type(layer).__name__, "it keeps state in native code")
    return dict(vars(layer)), paths.slots(layer)


def _held_by_hooks(chain: list[Any]) -> dict[int, paths.Path]:
    """By id, the paths of the objects that layers with hooks hold.

    Only the innermost layers count, since what a wrapper with hooks holds may well be the env's own.
    """
    held: dict[int, paths.Path] = {}
    for place in reversed(range(len(chain))):
        if not contents.has_hooks(chain[place]):
            break
        for name, value in vars(chain[place]).items():
            if name not in _BESIDE_HOOKS and not isinstance(value, (*paths.ATOMS, tuple, type)):
                held.setdefault(id(value), (("item", place), ("variable", name)))
    return held


def _refusal(name: str, reason: str) -> TypeError:
    layer = name.partition(".")[0]
    return TypeError(
        f"cannot take a snapshot of {name}: {reason}. Give {layer} the methods `snapshot_state()` and "
        "`restore_state(state)`"
    )

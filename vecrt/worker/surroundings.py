"""What a process has only once, kept apart for each env: the global generators and the working folder.

One *owner* at a time has these: an env, by its place in the group, or the *host*, which is the rest of the
process. An owner keeps them until another is entered, so an env that is alone in its worker costs nothing.
"""

import contextlib
import importlib
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from vecrt.batching.compiled import core
from vecrt.system.offspring import Family
from vecrt.worker import randomness
from vecrt.worker.randomness import PYTHON, TORCH, GlobalGenerator, Streams
from vecrt.worker.switch import ALERT, NOBODY, OWNER, Switch

_SPAWNS = (
    "subprocess.Popen",
    "os.fork",
    "os.forkpty",
    "os.posix_spawn",
    "os.spawn",
    "os.system",
    "_posixsubprocess.fork_exec",
    "_winapi.CreateProcess",
)
_AUDITED = ("os.chdir", "import", *_SPAWNS)
_SLOW_SECONDS = 20e-6  # As in the core.

_in_use: "weakref.WeakSet[Surroundings]" = weakref.WeakSet()
_is_audited = False


class _Settings(NamedTuple):
    """What is not copied as memory. `states` has those of generators whose memory was not found."""

    folder: str | None
    spare_normal: float | None
    bit_generator: Any
    states: dict[GlobalGenerator, Any]


class Surroundings:
    """Those of the envs in `span`.

    Args:
        family: It tags the processes that the envs start. Without one the host is the user's own process,
            whose generators are left as they are.

    Attributes:
        switch: The quick way between two owners that have the usual settings, which copies memory alone.
    """

    def __init__(self, span: range, streams: Streams, family: Family | None) -> None:
        self.host = len(span)
        self._span = span
        self._streams = streams
        self._family = family
        self._cells = np.array([self.host, 0], np.intp)
        self._is_unusual = np.zeros(len(span) + 1, np.bool_)
        self._memories: list[tuple[np.ndarray, np.ndarray]] = []  # Live bytes, and a copy for each owner.
        self._generators: list[GlobalGenerator] = []
        self._without_memory: list[GlobalGenerator] = []
        self._keys: list[tuple[int, ...]] = [()] * (len(span) + 1)  # Of each owner's streams.
        self._torch_seeds: dict[int, int] = {}  # From restored snapshots, in place of the owners' streams.
        self._seed_signs: dict[GlobalGenerator, int] = {}  # From before the prologue could seed them.
        self._settings: list[_Settings] = []
        self._thread = threading.get_ident()
        self._has_seen_torch = randomness.has_torch()
        self._homes: list[str | None] = [None] * len(span)
        self.switch: core.Switch | Switch | None = None

    def start(self, generation: int, load_prologue: Callable[[], Callable[[], Any] | None]) -> None:
        """Run the prologue as the host. The envs start in its folder, and their streams follow its seeds."""
        _watch(self)
        self._keys[self.host] = (-1, self._span.start, generation)
        if self._family:
            self._family.tag(self._span.start, is_env=False)
            for generator in randomness.loaded_generators():
                self._seed(generator, self.host)
        if prologue := load_prologue():
            seeded = self._find_seeded_by(prologue)
            self._streams = Streams(self._streams.entropy | {each.name: each.digest() for each in seeded})
        self._usual = self._read_settings()._replace(spare_normal=None)
        self._settings = [self._usual] * (self.host + 1)
        self._adopt_generators()
        make_switch = core.Switch if core else Switch
        self.switch = make_switch(
            self._memories,
            self._cells,
            self._is_unusual,
            vars(PYTHON.instance),
            os.fsencode(self._usual.folder or ""),
            get_bit_generator,
            self._usual.bit_generator,
        )

    def _find_seeded_by(self, prologue: Callable[[], Any]) -> list[GlobalGenerator]:
        """Run it, and return the generators that it may have seeded."""
        marked = randomness.loaded_generators()
        for generator in marked:
            randomness.note_seeding(generator)
            generator.mark()
            self._seed_signs[generator] = generator.seed_sign()
        prologue()
        seeded = []
        for generator in randomness.loaded_generators():
            has_lost_mark = generator in marked and not generator.is_marked()
            if has_lost_mark or generator.seed_sign() != self._seed_signs.get(generator):
                seeded.append(generator)
        return seeded

    def begin_env(self, index: int, generation: int) -> None:
        """Enter the surroundings of an env that is about to be built. `generation` counts its restarts."""
        self.enter(self.host)
        self._keys[index] = (self._span[index], generation)
        self._torch_seeds.pop(index, None)
        self._settings[index] = self._usual
        self.enter(index)
        for generator in self._generators:
            self._seed(generator, index)

    def note_built(self, index: int) -> None:
        self._homes[index] = _folder()
        if self._family:
            self._family.look_for_children()

    def enter(self, owner: int) -> None:
        """For what happens seldom. It notices every change, also one that native code has made."""
        self._exchange(owner)
        if self._family:
            self._family.look_for_children()
            self._tag(owner, is_exact=True)

    def enter_to_step(self, owner: int) -> None:
        if self.switch is None or not self.switch.to(owner):
            self._exchange(owner)
            if self._family:
                self._tag(owner, is_exact=False)

    def note_step(self, seconds: float) -> None:
        """After a step that the core has not timed."""
        if seconds > _SLOW_SECONDS and self.switch:
            self.switch.check_folder()

    def check_draws(self, index: int) -> None:
        """After an env's task, with an executor. Only envs on threads can fail this."""

    def has_envs_in_several_folders(self) -> bool:
        """From any thread."""
        if self.host == 1:
            return False
        if not self._is_unusual[: self.host].any():
            return _folder() != self._usual.folder
        owner = self._cells[OWNER]
        folders = {each.folder for index, each in enumerate(self._settings[: self.host]) if index != owner}
        if owner not in (self.host, NOBODY):
            folders.add(_folder())
        return len(folders) > 1

    def _tag(self, owner: int, is_exact: bool) -> None:
        """The quick switch does not tag, so it may only be used while the tag is the worker's."""
        assert self._family is not None
        if is_exact and owner != self.host:
            self._family.tag(self._span[owner], is_env=True)
            self._cells[ALERT] = 1
        else:
            self._family.tag(self._span.start, is_env=False)

    def _exchange(self, owner: int) -> None:
        old = int(self._cells[OWNER])
        if old == owner or not self._settings:
            return
        if len(self._generators) < 3 and randomness.has_torch():
            self._adopt_generators()
        present = self._read_settings()
        if old == self.host:
            randomness.note_seeding(PYTHON)
        if old != NOBODY:
            self._settings[old] = present
            self._is_unusual[old] = present != self._usual
            for live, copies in self._memories:
                copies[old] = live
        self._cells[:] = NOBODY, 1
        self._write_settings(self._settings[owner], present)
        for live, copies in self._memories:
            live[:] = copies[owner]
        self._cells[:] = owner, 0

    def _read_settings(self) -> _Settings:
        states = {generator: generator.get_state() for generator in self._without_memory}
        return _Settings(_folder(), PYTHON.instance.gauss_next, get_bit_generator(), states)

    def _write_settings(self, wanted: _Settings, present: _Settings) -> None:
        if wanted.folder != present.folder:
            _go_to(wanted.folder)
        if wanted.bit_generator is not present.bit_generator:
            set_bit_generator(wanted.bit_generator)
        for generator, state in wanted.states.items():
            generator.set_state(state)
        PYTHON.set_spare_normal(wanted.spare_normal)

    def _adopt_generators(self) -> None:
        """Give every other owner its stream of the generators that are new. An env may import torch."""
        present = int(self._cells[OWNER])
        for generator in randomness.loaded_generators()[len(self._generators) :]:
            self._generators.append(generator)
            memories = [
                (live, np.zeros((self.host + 1, len(live)), np.uint8)) for live in generator.find_memory()
            ]
            self._memories += memories
            if not memories:
                self._without_memory.append(generator)
                self._is_unusual[:] = True
            others = [owner for owner, key in enumerate(self._keys) if key and owner != present]
            kept = generator.get_state() if others else None
            for owner in others:
                self._seed(generator, owner)
                for live, copies in memories:
                    copies[owner] = live
                if not memories:
                    states = self._settings[owner].states | {generator: generator.get_state()}
                    self._settings[owner] = self._settings[owner]._replace(states=states)
            if others:
                generator.set_state(kept)

    def _first_seed(self, generator: GlobalGenerator, owner: int) -> int:
        if generator is TORCH and owner in self._torch_seeds:
            return self._torch_seeds[owner]
        return self._streams.number(generator, self._keys[owner])

    def _seed(self, generator: GlobalGenerator, owner: int) -> None:
        number = self._first_seed(generator, owner)
        generator.seed(number)
        if generator is TORCH and owner == self.host and self._family:
            torch = sys.modules["torch"]
            if hasattr(torch, "manual_seed") and torch.cuda._is_compiled():
                torch.cuda.manual_seed_all(number)

    def hear(self, event: str) -> None:
        """One of the audited events is about to happen, in any thread."""
        owner = int(self._cells[OWNER])
        self._cells[ALERT] = 1
        if event == "import" and not self._has_seen_torch and randomness.has_torch():
            self._has_seen_torch = True  # It is importing its own modules, so nobody has drawn yet.
            if self._family or owner != self.host:
                TORCH.seed(self._first_seed(TORCH, owner))
            self._seed_signs[TORCH] = TORCH.seed_sign()
        elif event in _SPAWNS and self._family:
            self._family.note_children()
            is_owners = threading.get_ident() == self._thread and owner not in (self.host, NOBODY)
            self._tag(owner, is_exact=is_owners)

    def save(self) -> dict[str, Any]:
        """Those of the env that was entered, for a snapshot. It has a folder only if the env has moved.

        An env may import torch late. So until it uses torch's generator, the seed stands for that.
        """
        owner, folder = int(self._cells[OWNER]), _folder()
        states = {generator.name: generator.get_state() for generator in randomness.loaded_generators()}
        saved = {"generators": states, "folder": folder if folder != self._homes[owner] else None}
        seed = self._first_seed(TORCH, owner)
        if TORCH.name not in states or states[TORCH.name] == TORCH.state_after_seeding(seed):
            states.pop(TORCH.name, None)
            return saved | {"torch_seed": seed}
        return saved

    def restore(self, saved: dict[str, Any]) -> None:
        owner = int(self._cells[OWNER])
        self._cells[ALERT] = 1
        if saved["folder"]:
            os.chdir(saved["folder"])
        elif _folder() != self._homes[owner]:
            _go_to(self._homes[owner])
        if "torch_seed" in saved:
            self._torch_seeds[owner] = saved["torch_seed"]
            if randomness.has_torch():
                TORCH.seed(saved["torch_seed"])
        elif not randomness.has_torch() and TORCH.name in saved["generators"]:
            with contextlib.suppress(ImportError):  # Then the env cannot draw from it either.
                importlib.import_module("torch")
        for generator in randomness.loaded_generators():
            if generator.name in saved["generators"]:
                generator.set_state(saved["generators"][generator.name])

    def end_processes_of(self, index: int, grace: float, sleep: Callable[[float], None]) -> None:
        """After the env was closed."""
        self.enter(self.host)
        if self._family:
            self._family.end_those_of_env(self._span[index], grace, sleep)

    def close(self) -> None:
        """In a worker the last env keeps its folder, for its threads and exit handlers."""
        if not self._family:
            self.enter(self.host)
        _in_use.discard(self)


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _go_to(folder: str | None) -> None:
    """An owner whose folder was deleted must not land in its neighbour's, so it gets another deleted one."""
    try:
        os.chdir(folder or "")
    except FileNotFoundError:
        os.chdir(stand_in := tempfile.mkdtemp())
        with contextlib.suppress(OSError):  # Windows refuses.
            os.rmdir(stand_in)


def _watch(surroundings: Surroundings) -> None:
    """The core's hook calls Python only for our events. Others, such as that of `id()`, come very often."""
    global _is_audited
    _in_use.add(surroundings)
    if _is_audited:
        return
    _is_audited = True
    if core:
        core.audit(_tell_all, tuple(name.encode() for name in _AUDITED))
    else:
        sys.addaudithook(lambda event, _: _tell_all(event) if event in _AUDITED else None)


def _tell_all(event: str) -> None:
    for surroundings in list(_in_use):
        surroundings.hear(event)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_use.clear)

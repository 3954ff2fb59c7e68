"""The files of a run. `docs/run-folders.md` describes the format."""

import contextlib
import dataclasses
import hashlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import cloudpickle
import filelock
import numpy as np
import pydantic_core
import safetensors.numpy

from vecrt.learning.agents.agent import State
from vecrt.learning.runs import migrations
from vecrt.learning.runs.settings import ALGORITHMS, Settings, validated

FORMAT_VERSION = 3
CHECKPOINT = "checkpoint.safetensors"
BEST = "best.safetensors"
_SETTINGS = "run.json"
_EXACT = "exact-resume.zip"
_LOCK = ".lock"
_DIGEST = "sha256"
# A checkpoint has these sections beside the agent's.
RUN_SECTIONS = ("metrics", "windows", "schedule", "exact", "best")
_REPLAY = "replay.npz"
_LARGEST_SETTINGS = 1 << 20


class FolderTaken(FileExistsError):
    """The folder already holds a run, or another process is training in it."""


def is_finite(state: State) -> bool:
    return all(np.isfinite(array).all() for arrays in state.values() for array in arrays.values())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


class RunFolder:
    """A file is replaced whole or not at all, and a checkpoint is one file: a kill loses nothing saved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @property
    def has_run(self) -> bool:
        return (self.path / _SETTINGS).exists()

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[bool]:
        """Keep other trainers out, and yield whether the folder already holds a run.

        A new run needs a folder that is empty or does not exist yet.
        """
        if self.path.is_file():
            raise FileExistsError(f"{self.path} is a file: choose a folder for the run")
        self._check(resume)
        made = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FolderTaken(f"another process is training in {self.path}") from None
        try:
            self._check(resume)  # Another trainer may have come and gone.
            yield self.has_run
        finally:
            is_unused = made and not self._contents()
            lock.release()  # First, since Windows cannot remove a file that is open.
            with contextlib.suppress(OSError):
                if is_unused:
                    (self.path / _LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    def _contents(self) -> list[str]:
        """The names of the files, except the hidden ones: the lock, and what a kill in mid-save leaves."""
        return [path.name for path in self.path.glob("[!.]*")]

    def _check(self, resume: bool) -> None:
        contents = self._contents()
        if _SETTINGS in contents:
            if not resume:
                raise FolderTaken(
                    f"{self.path} already holds a run: go on with --resume, or choose another --out"
                )
        # A trainer that was killed as it began leaves only its untrained checkpoint.
        elif contents and not (contents == [CHECKPOINT] and self._is_untrained()):
            raise FileExistsError(f"{self.path} is not empty, and has no {_SETTINGS}: choose another --out")

    def _is_untrained(self) -> bool:
        with contextlib.suppress(ValueError):
            return "metrics" not in self.read_checkpoint()
        return False

    def write(self, name: str, data: bytes) -> None:
        with replacing(self.path / name) as file:
            file.write(data)

    def write_exact(self, values: tuple[Any, ...]) -> None:
        """A zip file has a checksum, and takes a large replay buffer with no second copy in memory."""
        with replacing(self.path / _EXACT) as file, zipfile.ZipFile(file, "w") as archive:
            with archive.open("state.pickle", "w", force_zip64=True) as member:
                cloudpickle.dump(values, member, protocol=4)

    def read_exact(self) -> tuple[Any, ...] | None:
        path = self.path / _EXACT
        if not path.exists():
            return None
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("its checksum does not match")
                with archive.open("state.pickle") as member:
                    return migrations.Unpickler(member).load()
        except Exception as error:
            raise ValueError(
                f"{path} cannot be read ({error}): go on with --resume, which does not need it"
            ) from None

    def write_settings(self, settings: Settings) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(settings)}
        data = json.dumps(fields, indent=2, default=pydantic_core.to_jsonable_python).encode() + b"\n"
        if len(data) > _LARGEST_SETTINGS:
            raise ValueError(
                f"the settings take {len(data):,} bytes, and {_SETTINGS} may have {_LARGEST_SETTINGS:,}"
            )
        self.write(_SETTINGS, data)

    def write_replay(self, arrays: dict[str, Any]) -> None:
        with replacing(self.path / _REPLAY) as file:
            np.savez(file, **arrays)

    def read_replay(self) -> dict[str, np.ndarray] | None:
        path = self.path / _REPLAY
        if not path.exists():
            return None
        try:
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{path} is damaged ({error}): remove it to go on with an empty buffer"
            ) from None

    def read_settings(self) -> Settings:
        path = self.path / _SETTINGS
        if not path.is_file():
            raise FileNotFoundError(f"there is no run in {self.path}: it has no {_SETTINGS}")
        if path.stat().st_size > _LARGEST_SETTINGS:
            raise ValueError(f"{path} is too large: it may have at most {_LARGEST_SETTINGS:,} bytes")
        try:
            fields = json.loads(path.read_bytes())
            version = fields.get("format_version") if isinstance(fields, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no format_version")
            if version <= FORMAT_VERSION:
                known = {"format_version", *(field.name for field in dataclasses.fields(Settings))}
                if unknown := sorted(fields.keys() - known):
                    raise ValueError(f"it has the unknown key {unknown[0]!r}")
                settings = validated(Settings, migrations.settings_fields(fields, version))
                if settings.algo in ALGORITHMS:
                    return settings.spelled_out(ALGORITHMS[settings.algo])
                return settings
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        raise ValueError(
            f"{path} has format version {version}, and this vecrt reads {FORMAT_VERSION}: upgrade vecrt"
        )

    def write_checkpoint(self, state: State, file: str = CHECKPOINT) -> None:
        arrays = {
            f"{section}/{name}": np.asarray(array, order="C")
            for section, named in state.items()
            for name, array in named.items()
        }
        self.write(file, safetensors.numpy.save({**arrays, _DIGEST: _digest(arrays)}))

    def read_checkpoint(self, file: str = CHECKPOINT) -> State:
        path = self.path / file
        if not path.is_file():
            if file == BEST:
                raise FileNotFoundError(
                    f"the run in {self.path} has no best checkpoint: train with --eval-every"
                )
            raise FileNotFoundError(f"the run in {self.path} is damaged: it has no {file}")
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if not np.array_equal(arrays.pop(_DIGEST, []), _digest(arrays)):
            raise ValueError(f"{path} is damaged: its checksum does not match")
        state: State = {}
        for key in sorted(arrays):
            section, _, name = key.partition("/")
            state.setdefault(section, {})[name] = arrays[key]
        return state


def _digest(arrays: dict[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for key in sorted(arrays):
        array = arrays[key]
        digest.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)

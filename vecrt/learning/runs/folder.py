"""The files of a run. `docs/run-folders.md` describes the format."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
import safetensors.numpy

from vecrt.learning.runs.settings import Settings, validated

FORMAT_VERSION = 1

State = dict[str, dict[str, np.ndarray]]  # Arrays by section and name.

_SETTINGS, _CHECKPOINT, _LOCK, _DIGEST = "run.json", "checkpoint.safetensors", ".lock", "sha256"


class RunFolder:
    """A file is replaced whole or not at all, and a checkpoint is one file: a kill loses nothing saved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @contextlib.contextmanager
    def claimed(self, new: bool) -> Iterator[None]:
        """Keep other trainers out. A `new` run needs a folder that is empty or not there."""
        if self.path.is_file():
            raise FileExistsError(f"{self.path} is a file: choose a folder for the run")
        if new:
            self._check_empty()
        made = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(f"another process is training in {self.path}") from None
        try:
            if new:
                self._check_empty()  # Another trainer may have come and gone.
            yield
        finally:
            if made and not self._contents():
                (self.path / _LOCK).unlink(missing_ok=True)
                self.path.rmdir()
            lock.release()

    def _contents(self) -> list[str]:
        """Without hidden files: the lock, and what a kill in mid-save leaves."""
        return [path.name for path in self.path.glob("[!.]*")]

    def _check_empty(self) -> None:
        if _SETTINGS in self._contents():
            raise FileExistsError(
                f"{self.path} already holds a run: go on with --resume, or choose another --out"
            )
        if self._contents():
            raise FileExistsError(f"{self.path} is not empty: choose another --out")

    def write(self, name: str, data: bytes) -> None:
        partial = self.path / f".{name}.partial"
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)

    def write_settings(self, settings: Settings) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(settings)}
        self.write(_SETTINGS, json.dumps(fields, indent=2).encode() + b"\n")

    def read_settings(self) -> Settings:
        path = self.path / _SETTINGS
        if not path.is_file():
            raise FileNotFoundError(f"there is no run in {self.path}: it has no {_SETTINGS}")
        try:
            fields = json.loads(path.read_bytes())
            version = fields.get("format_version") if isinstance(fields, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no format_version")
            if version <= FORMAT_VERSION:
                known = {"format_version", *(field.name for field in dataclasses.fields(Settings))}
                if unknown := sorted(fields.keys() - known):
                    raise ValueError(f"it has the unknown key {unknown[0]!r}")
                return validated(Settings, fields).spelled_out()
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        raise ValueError(
            f"{path} has format version {version}, and this vecrt reads {FORMAT_VERSION}: upgrade vecrt"
        )

    def write_checkpoint(self, state: State) -> None:
        arrays = {
            f"{section}/{name}": np.asarray(array, order="C")
            for section, named in state.items()
            for name, array in named.items()
        }
        self.write(_CHECKPOINT, safetensors.numpy.save({**arrays, _DIGEST: _digest(arrays)}))

    def read_checkpoint(self) -> State:
        path = self.path / _CHECKPOINT
        if not path.is_file():
            raise FileNotFoundError(f"the run in {self.path} is damaged: it has no {_CHECKPOINT}")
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

"""Windows: temporary files as shared memory, kernel semaphores, and a Job Object for each worker."""

import contextlib
import ctypes
import functools
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from ctypes.wintypes import BOOL, DWORD, HANDLE, LONG, LPCWSTR, LPVOID
from typing import Any

import numpy as np
import psutil

from vecrt.system.descriptors import Descriptor
from vecrt.system.pages import Pages

assert sys.platform == "win32"  # For type checkers.

import msvcrt  # noqa: E402

START_METHODS = ("spawn",)
HAS_FUTEX = LENDS = False
JOB_SIGNALS = (signal.SIGINT, signal.SIGBREAK)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)

_INFINITE = 0xFFFFFFFF
_SYNCHRONIZE = 0x100000
_EVENT_MODIFY_STATE = 2
_SAME_ACCESS = 2
_PAGE_READWRITE = 4
_FILE_MAP_COPY = 1
_FILE_MAP_WRITE = 2
_EXTENDED_LIMITS = 9
_LIMIT_FLAGS = 4  # The index of `LimitFlags` among the DWORDs of the extended limits.
_KILL_ON_JOB_CLOSE = 0x2000
_NO_CRASH_DIALOGS = 3
_ONLY_ONCE = 8
_CRASHES = {0xC0000005: "an access violation", 0xC00000FD: "a stack overflow", 0xC0000409: "an abort"}

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_spawning = threading.Lock()


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """Bind a function of kernel32 that returns 0 when it fails, so that it raises instead."""

    def check(value: Any, *_: Any) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = _kernel[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_close = _function("CloseHandle", BOOL, HANDLE)
_duplicate = _function("DuplicateHandle", BOOL, HANDLE, HANDLE, HANDLE, LPVOID, DWORD, BOOL, DWORD)
_create_mapping = _function("CreateFileMappingW", HANDLE, HANDLE, LPVOID, DWORD, DWORD, DWORD, LPCWSTR)
_map_view = _function("MapViewOfFile", LPVOID, HANDLE, DWORD, DWORD, DWORD, ctypes.c_size_t)
_unmap_view = _function("UnmapViewOfFile", BOOL, LPVOID)
_create_semaphore = _function("CreateSemaphoreW", HANDLE, LPVOID, LONG, LONG, LPCWSTR)
_release_semaphore = _function("ReleaseSemaphore", BOOL, HANDLE, LONG, LPVOID)
_create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
_limit_job = _function("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
_join_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
_end_job = _function("TerminateJobObject", BOOL, HANDLE, DWORD)
_open_process = _function("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
_create_event = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
_open_event = _function("OpenEventW", HANDLE, DWORD, BOOL, LPCWSTR)
_set_event = _function("SetEvent", BOOL, HANDLE)
_register_wait = _function("RegisterWaitForSingleObject", BOOL, LPVOID, HANDLE, LPVOID, LPVOID, DWORD, DWORD)
_wait = _kernel.WaitForSingleObject
_wait.argtypes = HANDLE, DWORD
_THIS_PROCESS = HANDLE(-1)


class _Handle:
    """Owns a kernel object. A child that is started with it finds it under the same number."""

    def __init__(self, number: int) -> None:
        self.number = number
        os.set_handle_inheritable(number, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handle, (self.number,)

    def close(self, _close: Any = _close) -> None:  # Bound early, for the interpreter's shutdown.
        number, self.number = getattr(self, "number", 0), 0
        if number:
            _close(number)

    __del__ = close


class _File(Descriptor):
    @property
    def number(self) -> int:
        return msvcrt.get_osfhandle(self.fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received_file, (self.number,)


def _received_file(number: int) -> _File:
    os.set_handle_inheritable(number, False)
    return _File(msvcrt.open_osfhandle(number, os.O_NOINHERIT))


def copy_for_child(number: int) -> _Handle:
    copy = HANDLE()
    _duplicate(_THIS_PROCESS, number, _THIS_PROCESS, ctypes.byref(copy), 0, False, _SAME_ACCESS)
    return _Handle(copy.value or 0)


def usable_cores() -> int:
    with contextlib.suppress(psutil.Error, OSError):
        return len(psutil.Process().cpu_affinity() or ()) or os.cpu_count() or 1
    return os.cpu_count() or 1


def usable_memory() -> int:
    return psutil.virtual_memory().available


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def shared_file() -> Descriptor:
    """Windows keeps a short-lived file in memory if it can, and deletes it with its last handle."""
    made, path = tempfile.mkstemp(prefix="vecrt")
    os.close(made)
    return _File(os.open(path, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED))


def _mapping(file: Any, size: int) -> "contextlib.closing[_Handle]":
    return contextlib.closing(
        _Handle(_create_mapping(file.number, None, _PAGE_READWRITE, *divmod(size, 2**32), None))
    )


def grow_file(file: Descriptor, size: int) -> None:
    """A new mapping lengthens the file, also while older ones are in use."""
    with _mapping(file, size):
        pass


def map_file(file: Descriptor, size: int, offset: int = 0, private: bool = False) -> np.ndarray:
    with _mapping(file, offset + size) as mapping:
        access = _FILE_MAP_COPY if private else _FILE_MAP_WRITE
        address = _map_view(mapping.number, access, *divmod(offset, 2**32), size)
    return np.asarray(Pages(address, size, functools.partial(_unmap_view, address)))


class Semaphore:
    def __init__(self) -> None:
        self.handles = [_Handle(_create_semaphore(None, 0, 2**31 - 1, None))]

    def post(self) -> None:
        _release_semaphore(self.handles[0].number, 1, None)

    def take(self, timeout: float | None) -> bool:
        return not _wait(self.handles[0].number, _INFINITE if timeout is None else math.ceil(1000 * timeout))


def give_way() -> None:
    _kernel.SwitchToThread()


class Tree:
    """A job whose processes end with its last handle. The worker enters it itself, and closes its own."""

    def __init__(self) -> None:
        self.lifeline = _Handle(_create_job(None, None))
        limits = (DWORD * (36 if sys.maxsize > 2**32 else 28))()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
        limits[_LIMIT_FLAGS] = _KILL_ON_JOB_CLOSE
        _limit_job(self.lifeline.number, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))

    def started(self, pid: int) -> None:
        pass

    def end(self, leader: psutil.Process | None) -> None:
        if self.lifeline.number:
            _end_job(self.lifeline.number, 1)
        self.lifeline.close()


def join_tree(lifeline: _Handle) -> int:
    _kernel.SetErrorMode(_NO_CRASH_DIALOGS)  # A dialog would turn a crash into a hang.
    _join_job(lifeline.number, _THIS_PROCESS)
    lifeline.close()
    return _open_process(_SYNCHRONIZE, False, psutil.Process().ppid())


def hold_signals(numbers: Sequence[int] = JOB_SIGNALS) -> Callable[[], Any]:
    """There is nothing to hold or to undo: a child in a new process group starts deaf to Ctrl-C."""
    return _nothing


def take_signals(terminated: Callable[[], None]) -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def offer_stack(log: Descriptor) -> None:
    """A thread of the system's, which needs no GIL, raises SIGABRT. `faulthandler` then writes the stacks."""
    event = _create_event(None, True, False, f"vecrt-stack-{os.getpid()}")
    raise_signal = ctypes.cast(ctypes.CDLL("ucrtbase")["raise"], LPVOID)
    _register_wait(ctypes.byref(HANDLE()), event, raise_signal, int(signal.SIGABRT), _INFINITE, _ONLY_ONCE)


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(OSError):
        event = _Handle(_open_event(_EVENT_MODIFY_STATE, False, f"vecrt-stack-{pid}"))
        _set_event(event.number)


def describe_exit(code: int) -> str:
    return f"crashed with {_CRASHES[code]}" if code in _CRASHES else f"exited with code {code}"


def spawn(
    arguments: list[str], environment: dict[str, str], folder: str | None, handles: Sequence[Any]
) -> "subprocess.Popen[bytes]":
    # A venv's python.exe only starts the real one, which would then not be our child.
    python = getattr(sys, "_base_executable", sys.executable)
    if python != sys.executable:
        environment = environment | {"__PYVENV_LAUNCHER__": sys.executable}
    numbers = list({handle.number for handle in handles})
    with _spawning, contextlib.ExitStack() as stack:
        for number in numbers:
            stack.callback(os.set_handle_inheritable, number, False)
            os.set_handle_inheritable(number, True)
        return subprocess.Popen(
            [python, *arguments],
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,  # With one stream named, the other two are passed on as well.
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": numbers}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )


def _nothing(*_: Any) -> Any:
    """For what Windows does not offer, or does not need."""


free_pages = own_pages = handles_sigterm = allow_descriptors = describe_limits = sleeps = _nothing
affinity = set_affinity = holds_gpu = is_deadlocked = has_had_children = _nothing

"""Where a fork cannot work. Each function returns the reason, or None."""

import ast
import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from vecrt.system import native

_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_")
_READ_BY_GPUS = ("CUDA_", "NVIDIA_", "HIP_", "ROCR_", "HSA_")
_LIBRARIES = {"xla": "jax", "tf": "tensorflow", "pytorch": "torch", "pyopengl": "OpenGL", "sdl": "pygame"}


def live_runtime() -> str | None:
    """The threads of JAX and TensorFlow do not survive a fork, and the child cannot start new ones."""
    if (jax := sys.modules.get("jax._src.xla_bridge")) and getattr(jax, "_backends", None):
        return "JAX is in use"
    eager = sys.modules.get("tensorflow.python.eager.context")
    if getattr(getattr(eager, "_context", None), "_initialized", False):
        return "TensorFlow is in use"
    return None


def gpu_context() -> str | None:
    cuda = sys.modules.get("torch.cuda")
    if native.holds_gpu() or (cuda and cuda.is_initialized()):
        return "this process holds a GPU context"
    return None


def late_variable(name: str) -> str | None:
    """Whether setting an environment variable after a fork would be too late."""
    if name.startswith(_READ_BY_GPUS):
        reason = gpu_context()
        return f"{name} is set for it, and {reason}" if reason else None
    if name.startswith(_READ_AT_START):
        return f"{name} is read when a process starts"
    word = name.partition("_")[0].lower()
    library = _LIBRARIES.get(word, word)
    is_loaded = library in sys.modules and library not in sys.stdlib_module_names
    reader = library if is_loaded else next(_readers(name), None)
    if reader is None:
        return None
    return f"{name} may have been read when {reader} was imported"


def _readers(name: str) -> Iterator[str]:
    """The imported modules that name a variable outside their functions."""
    skipped = os.path.join(sysconfig.get_path("stdlib"), "")
    for module, loaded in list(sys.modules.items()):
        with contextlib.suppress(AttributeError, KeyError, OSError, SyntaxError, TypeError, ValueError):
            path = object.__getattribute__(loaded, "__dict__")["__file__"]  # A lazy module stays unloaded.
            is_standard = path.startswith(skipped) and "-packages" not in path
            if module != "__main__" and path.endswith(".py") and not is_standard:
                source = Path(path).read_bytes()
                if name.encode() in source and _mentions(ast.parse(source), name):
                    yield module


def _mentions(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Constant):
        return node.value == name
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    return not is_function and any(_mentions(child, name) for child in ast.iter_child_nodes(node))

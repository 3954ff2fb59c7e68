"""A gradient step as a CUDA graph. This is all the learners' code that only a GPU can run."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vecrt.batching.arrays import map_tree
from vecrt.learning.architecture import Losses, Step

_MOST_GRAPHS = 4  # A step whose shapes or settings keep changing gains nothing.
_WARM_UPS = 2  # Libraries choose their kernels and take their memory in the first calls.


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(found.append, tree)
    return found


def _cloned(tree: Any) -> Any:
    return map_tree(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, tree)


class _Graph:
    """One recorded step. It keeps its own copy of the arguments, and writes into its own result."""

    def __init__(self, step: Step, arguments: tuple[Any, ...]) -> None:
        self._arguments = _cloned(arguments)
        self._inputs = _leaves(self._arguments)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                step(*self._arguments)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        # A thread that collects may use the GPU meanwhile.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._result = step(*self._arguments)
            self._numbers = torch.stack([number.float() for number in _leaves(self._result)])

    def replay(self, inputs: list[torch.Tensor]) -> Losses:
        for own, given in zip(self._inputs, inputs):
            own.copy_(given)
        self._graph.replay()
        numbers = iter(self._numbers.clone().unbind())
        return map_tree(lambda _: next(numbers), self._result)


class CapturedStep:
    """Calls `step` through a graph for each set of shapes.

    Each graph proves itself: its first result, and the `state` after it, are compared with those of the plain
    step. After an error or a difference there is one warning, and the plain step takes over.

    Args:
        state: Every tensor that `step` changes.
        prepare: Called before each step. It returns the Python values that a graph would hold on to.
    """

    def __init__(self, step: Step, state: Sequence[torch.Tensor], prepare: Callable[[], Any]) -> None:
        self._step = step
        self._state = state
        self._prepare = prepare
        self._graphs: dict[Any, _Graph] = {}
        self._has_failed = False

    def __call__(self, *arguments: Any) -> Losses:
        inputs = _leaves(arguments)
        key = self._prepare(), *[(each.shape, each.dtype) for each in inputs]
        if key in self._graphs:
            return self._graphs[key].replay(inputs)
        if self._has_failed or len(self._graphs) == _MOST_GRAPHS:
            return self._step(*arguments)
        return self._capture(key, arguments)

    def _capture(self, key: Any, arguments: tuple[Any, ...]) -> Losses:
        before = self._save()
        result = self._step(*arguments)
        after = self._save()
        state_after, _ = after
        try:
            with torch.cuda.device(self._state[0].device):
                graph = _Graph(self._step, arguments)
                self._load(before)
                replayed = graph.replay(_leaves(arguments))
            self._compare([*_leaves(replayed), *self._state], [*_leaves(result), *state_after])
            self._graphs[key] = graph
            return replayed  # As every later step, so that it does not matter where a run was resumed.
        except Exception as error:
            self._has_failed = True
            self._graphs.clear()
            warnings.warn(
                f"vecrt cannot capture a gradient step, so it takes a slower way: {error}", stacklevel=2
            )
        self._load(after)
        return result

    @staticmethod
    def _compare(found: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
        for first, second in zip(found, expected):
            if not torch.allclose(first.double(), second.double(), rtol=1e-3, atol=1e-5, equal_nan=True):
                raise RuntimeError("its first result differs from that of the plain step")

    def _save(self) -> tuple[list[torch.Tensor], torch.Tensor | None]:
        device = self._state[0].device
        generator = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return [tensor.clone() for tensor in self._state], generator

    def _load(self, saved: tuple[list[torch.Tensor], torch.Tensor | None]) -> None:
        values, generator = saved
        for tensor, value in zip(self._state, values):
            tensor.copy_(value)
        if generator is not None:
            torch.cuda.set_rng_state(generator, self._state[0].device)

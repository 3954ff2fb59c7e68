"""What drawing in place, lending batches, packing graphs and observables are worth."""

import functools
from typing import Annotated

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

import vecrt
from benchmarks import workloads
from benchmarks.report import Calls, compare, judge, run_parts, show
from vecrt.cli.timing import Stepper, gymnasium_async


class Painter(vecrt.InPlaceEnv):
    observation_space, action_space = workloads.pixels(480, 640), gymnasium.spaces.Discrete(2)

    def __init__(self, in_place: bool) -> None:
        self._canvas = self.observation_buffer if in_place else lambda: np.empty((480, 640, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        image = self._canvas()
        image.fill(action)
        return image, 0.0, False, False, {}


def camera() -> None:
    factories = [workloads.camera] * 8
    # A lent batch costs its page faults only when it is read, so that is timed too.
    for label, use in (("Camera x 8", None), ("Camera x 8, every byte read", np.max)):
        rates = compare(
            {
                "vecrt": lambda use=use: Stepper(vecrt.AsyncVectorEnv(factories), use),
                "Sync": lambda use=use: Stepper(SyncVectorEnv(factories), use),
            }
        )
        judge(f"{label}: vecrt / Sync", rates["vecrt"], rates["Sync"], 1 if use else 2)
        show(rates)


def in_place() -> None:
    def build(in_place: bool) -> Stepper:
        return Stepper(vecrt.AsyncVectorEnv([functools.partial(Painter, in_place)] * 8))

    rates = compare({"in place": lambda: build(True), "returned": lambda: build(False)})
    judge("480 x 640, drawn in place / returned", rates["in place"], rates["returned"], 1.3)
    show(rates)


def observables() -> None:
    names = [f"x{index}" for index in range(20)]
    marks = dict.fromkeys(names, Annotated[float, vecrt.Observable()])
    env = type("Gauges", (vecrt.SensorEnv,), {"__annotations__": marks})()
    for index, name in enumerate(names):
        setattr(env, name, index / 7)
    fields = ", ".join(f"env.{name}" for name in names)
    by_hand = eval(f"lambda: np.array([{fields}], np.float32)", {"np": np, "env": env})
    rates = compare({"observe": lambda: Calls(env.observe), "np.array": lambda: Calls(by_hand)}, seconds=0.05)
    judge(
        "20 observables: time of observe() / np.array([...])", rates["np.array"], rates["observe"], 1.5, True
    )


def pyg() -> None:
    import torch
    from torch_geometric.data import Batch, Data

    torch.set_num_threads(1)

    def collate(graphs: tuple) -> Batch:
        tensors = [map(torch.from_numpy, graph) for graph in graphs]
        return Batch.from_data_list([Data(x, links.T.long(), edges) for x, edges, links in tensors])

    factories = [workloads.graph] * 32
    rates = compare(
        {
            "vecrt": lambda: Stepper(
                vecrt.AsyncVectorEnv(factories, graphs="packed"), vecrt.GraphBatch.to_pyg
            ),
            "Async": lambda: Stepper(gymnasium_async(factories), collate),
        }
    )
    judge("Graph x 32 as a PyG batch: vecrt / Async and from_data_list", rates["vecrt"], rates["Async"], 10)
    show(rates)


if __name__ == "__main__":
    run_parts(__doc__, camera, in_place, observables, pyg)

"""A run's policy as an ONNX file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vecrt.learning.architecture import ArchitectureFactory, SpacesDefinition
from vecrt.learning.networks.onnx import to_onnx
from vecrt.learning.runs.evaluation import load_agent
from vecrt.learning.runs.folder import RunFolder, replacing
from vecrt.learning.runs.settings import Parts
from vecrt.system.extras import needed
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.registry import Wrapper
from vecrt.worker.factories import Factory


def export(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    best: bool = False,
    env: str | Factory | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    architecture: ArchitectureFactory | str | None = None,
) -> None:
    """Write `agent.act` as ONNX: from the env's observations to its actions, for any batch size.

    The keywords are those of `evaluate`.
    """
    with needed("onnx", "export"):
        import onnxscript  # noqa: F401
    path = Path(file)
    if path.suffix != ".onnx" or not path.parent.is_dir():
        raise ValueError(f"expected the name of an .onnx file in a folder that is there, got {path}")
    factory = Parts(env, env_kwargs, wrappers).factory(RunFolder(run).read_settings())
    with AsyncVectorEnv([factory], num_workers=0) as envs:
        spaces = SpacesDefinition(envs.single_observation_space, envs.single_action_space)
    data = to_onnx(load_agent(run, spaces, architecture=architecture, device="cpu", best=best))
    with replacing(path) as opened:
        opened.write(data)

"""A run's policy as an ONNX file."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from vecrt.learning.agents.agent import Agent
from vecrt.learning.agents.normalization import Scale
from vecrt.learning.architecture import ArchitectureFactory
from vecrt.learning.runs import watching
from vecrt.learning.runs.folder import replacing
from vecrt.learning.runs.loading import Stored
from vecrt.learning.runs.parts import Envs, Parts
from vecrt.learning.runs.tasks import spaces_of
from vecrt.system.extras import needed
from vecrt.vector.registry import Wrapper

logger = logging.getLogger("vecrt")

_LEAVE_OBSERVATIONS = (
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    gymnasium.wrappers.NormalizeReward,
    gymnasium.wrappers.RecordEpisodeStatistics,
    gymnasium.wrappers.TimeLimit,
    watching.Watch,
)


def export(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    best: bool = False,
    env: Envs | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    architecture: ArchitectureFactory | str | None = None,
    algo: type[Agent] | str | None = None,
    trust: bool = False,
) -> None:
    """Write `agent.act` as ONNX: from the env's observations to its actions, for any batch size.

    A `NormalizeObservation` that is the last wrapper to change observations becomes part of the file.
    The keywords mean what they do for `evaluate`.

    Args:
        run: The run folder.
        file: The .onnx file to write, in a folder that exists.
    """
    with needed("onnx", "export"):
        import onnxscript  # noqa: F401

        from vecrt.learning.networks.onnx import to_onnx
    path = Path(file)
    if path.suffix != ".onnx" or not path.parent.is_dir():
        raise ValueError(f"expected the name of an .onnx file in a folder that is there, got {path}")
    parts = Parts(
        env=env,
        eval_env_kwargs=env_kwargs,
        eval_wrappers=wrappers,
        architecture=architecture,
        algo=algo,
        trust=trust,
    )
    stored = Stored(run, best, parts)
    moments = {name: each for name, each in stored.learned.items() if name.startswith("obs_rms")}
    tasks = stored.tasks()
    with tasks.build(len(tasks), num_workers=0) as envs:
        spaces = spaces_of(envs)
        scale = envs.apply(_last_normalization)[0] if len(moments) == 1 else None
    metadata = {}
    if moments and scale is None:
        logger.warning(
            "the file takes normalized observations, and the wrapper's moments are in its metadata"
        )
        for name, each in moments.items():
            metadata[name] = json.dumps({"mean": each.mean.tolist(), "variance": each.variance.tolist()})
    data = to_onnx(stored.agent(spaces, "cpu"), scale, metadata)
    with replacing(path) as opened:
        opened.write(data)


def _last_normalization(env: Any) -> Scale | None:
    last = [layer for layer in watching.layers_of(env) if not isinstance(layer, _LEAVE_OBSERVATIONS)][-1]
    if type(last) is not gymnasium.wrappers.NormalizeObservation:
        return None
    mean = np.float64(last.obs_rms.mean)
    variance = np.float64(last.obs_rms.var)
    return Scale(0, np.asarray(mean), 1 / np.sqrt(variance + last.epsilon))

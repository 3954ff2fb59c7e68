"""`vecrt train` and `vecrt evaluate`."""

import contextlib
import enum
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vecrt import cluster, learning
from vecrt.cli.common import AsJson, EnvId, EnvKwargs, NumWorkers, command, parse_pairs

_RAY = "On Ray"


class Algorithm(enum.StrEnum):
    PPO = "ppo"
    DQN = "dqn"


class Mode(enum.StrEnum):
    ROLLOUTS = "rollouts"
    GRADIENTS = "gradients"


def train(
    env_id: EnvId,
    algo: Annotated[Algorithm | None, typer.Option(show_default="ppo")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Env steps in all.", show_default="100000")] = None,
    seed: Annotated[int | None, typer.Option(min=0, show_default="0")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/ENV_ID")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    num_envs: Annotated[int | None, typer.Option(min=1, show_default="8")] = None,
    num_workers: NumWorkers = None,
    env_kwarg: EnvKwargs = None,
    wrapper: Annotated[
        list[str] | None,
        typer.Option(help="module:Class, or 'Class(key=value)' from gymnasium.wrappers. Repeatable."),
    ] = None,
    hyperparameter: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A hyperparameter. Repeatable.")
    ] = None,
    mask_key: Annotated[str | None, typer.Option(help="The info key that has the legal actions.")] = None,
    architecture: Annotated[
        str | None, typer.Option(help="An Architecture of your own, as module:Class.")
    ] = None,
    max_restarts: Annotated[
        int | None, typer.Option(min=0, help="How often each env may be rebuilt.")
    ] = None,
    step_timeout: Annotated[
        float | None, typer.Option(help="Seconds after which a step counts as hung.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS|local", help="Collect on this cluster.", rich_help_panel=_RAY),
    ] = None,
    num_actors: Annotated[
        int | None, typer.Option(min=1, show_default="what fits", rich_help_panel=_RAY)
    ] = None,
    cpus_per_actor: Annotated[int | None, typer.Option(min=1, show_default="1", rich_help_panel=_RAY)] = None,
    mode: Annotated[
        Mode | None, typer.Option(help="What actors return.", show_default="rollouts", rich_help_panel=_RAY)
    ] = None,
    max_lag: Annotated[
        int | None,
        typer.Option(
            min=0, help="Updates by which a rollout may be old.", show_default="1", rich_help_panel=_RAY
        ),
    ] = None,
) -> None:
    """Train PPO or DQN into a run folder. Ctrl-C saves."""
    out = out or Path("runs", re.sub(r"[^\w-]+", "-", env_id))
    saved = f"interrupted: what was learned is in {out}; add --resume to go on"
    with command(lambda: saved if (out / "run.json").exists() else "interrupted before training began"):
        on_ray = _given(
            num_actors=num_actors, cpus_per_actor=cpus_per_actor, mode=mode and mode.value, max_lag=max_lag
        )
        if on_ray and ray is None:
            raise ValueError(f"--{next(iter(on_ray)).replace('_', '-')} needs --ray")
        arguments = _given(
            algo=algo and algo.value,
            steps=steps,
            seed=seed,
            num_envs=num_envs,
            env_kwargs=parse_pairs("--env-kwarg", env_kwarg),
            wrappers=wrapper or None,
            hyperparameters=parse_pairs("--set", hyperparameter),
            mask_key=mask_key,
            architecture=architecture,
            vector_kwargs=_given(
                num_workers=num_workers, max_restarts=max_restarts, step_timeout=step_timeout
            ),
            resume=resume,
            progress=True,
        )
        if ray is None:
            learning.train(env_id, out, **arguments)
        else:
            with _connection(ray, num_actors or 2, cpus_per_actor or 1):
                cluster.train(env_id, out, **on_ray, **arguments)
    print(f"saved the run in {out}", file=sys.stderr)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _connection(address: str, nodes: int, cpus: int) -> contextlib.AbstractContextManager[Any]:
    if address == "local":
        return cluster.local_cluster(nodes, cpus_per_node=cpus)
    cluster._connect(address)
    return contextlib.nullcontext()


def evaluate(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    episodes: Annotated[int, typer.Option(min=1)] = 100,
    seed: Annotated[int, typer.Option(min=0, help="Episode k starts from this seed plus k.")] = 0,
    max_steps: Annotated[int, typer.Option(min=1, help="An episode is cut after this many steps.")] = 100_000,
    num_workers: NumWorkers = None,
    env_kwarg: EnvKwargs = None,
    as_json: AsJson = False,
) -> None:
    """Play episodes with a run's best actions, and report their return."""
    with command():
        kwargs = parse_pairs("--env-kwarg", env_kwarg)
        result = learning.evaluate(
            run, episodes, seed=seed, max_steps=max_steps, num_workers=num_workers, env_kwargs=kwargs
        )
    line = "mean return {mean_return:.5g} (deviation {std_return:.3g}) over {episodes} episodes"
    print(json.dumps(result) if as_json else line.format(**result))

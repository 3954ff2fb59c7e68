"""`vecrt train`, `vecrt evaluate`, `vecrt export` and `vecrt compare`."""

import contextlib
import enum
import functools
import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from vecrt import cluster, learning
from vecrt.cli.common import ENV_HELP, AsJson, EnvKwargs, NumWorkers, command, parse_pairs
from vecrt.system.extras import needed

_RAY = "On Ray"
_LONGEST_NAME = 200  # File systems allow 255.
RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Best = Annotated[bool, typer.Option("--best", help="Take the best checkpoint of --eval-every.")]
Trust = Annotated[bool, typer.Option("--trust", help="Let the file name any function as its env.")]
Opponent = Annotated[
    str | None,
    typer.Option(
        metavar="random|self|DIR",
        help="Who plays the other seats in an evaluation.",
        show_default="random in a turn-based game",
    ),
]
Wrappers = Annotated[
    list[str] | None,
    typer.Option(help="module:Class, or 'Class(key=value)' from gymnasium.wrappers. Repeatable."),
]


class Mode(enum.StrEnum):
    ROLLOUTS = "rollouts"
    GRADIENTS = "gradients"


def train(
    env_ids: Annotated[list[str] | None, typer.Argument(metavar="ENV_ID...", help=ENV_HELP)] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings. Flags win over it.")] = None,
    algo: Annotated[
        str | None, typer.Option(help="ppo, dqn, sac or module:Class.", show_default="ppo")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Env steps in all.", show_default="100000")] = None,
    seed: Annotated[int | None, typer.Option(min=0, show_default="0")] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="0,1,2", help="One run for each, in turn, in OUT/seedN.")
    ] = None,
    init_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Start from this run's agent.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/ENV_ID")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run, or start it.")] = False,
    exact_resume: Annotated[
        bool, typer.Option("--exact-resume", help="--resume, with envs and random numbers as they were.")
    ] = False,
    stop_after: Annotated[int | None, typer.Option(min=1, help="Pause after this many more steps.")] = None,
    eval_every: Annotated[
        int | None, typer.Option(min=1, help="Steps between evaluations. The best checkpoint is kept.")
    ] = None,
    eval_episodes: Annotated[int | None, typer.Option(min=1, show_default="16")] = None,
    eval_env_kwarg: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Over --env-kwarg, in evaluations. Repeatable."),
    ] = None,
    eval_wrapper: Annotated[
        list[str] | None, typer.Option(help="In place of --wrapper, in evaluations.")
    ] = None,
    eval_in_place: Annotated[
        bool, typer.Option("--eval-in-place", help="Evaluate on the run's own envs.")
    ] = False,
    opponent: Opponent = None,
    pad: Annotated[bool, typer.Option("--pad", help="Pad the spaces of envs or agents that differ.")] = False,
    max_lag: Annotated[
        int | None,
        typer.Option(min=0, help="With 1, collect while learning.", show_default="0, and 1 on Ray"),
    ] = None,
    save_replay: Annotated[
        bool | None, typer.Option(help="Keep the replay buffer in the run folder.", show_default="yes")
    ] = None,
    trust: Trust = False,
    log_info: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="An info key for the metrics. Repeatable.")
    ] = None,
    num_envs: Annotated[int | None, typer.Option(min=1, show_default="8")] = None,
    num_workers: NumWorkers = None,
    env_kwarg: EnvKwargs = None,
    wrapper: Wrappers = None,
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
    working_dir: Annotated[
        Path | None, typer.Option(help="A folder with your env's code, for the nodes.", rich_help_panel=_RAY)
    ] = None,
    runtime_env: Annotated[
        str | None, typer.Option(metavar="JSON", help="Ray's, for the actors.", rich_help_panel=_RAY)
    ] = None,
    mode: Annotated[
        Mode | None, typer.Option(help="What actors return.", show_default="rollouts", rich_help_panel=_RAY)
    ] = None,
) -> None:
    """Train PPO, DQN or SAC into a run folder. Ctrl-C saves."""
    # Changed in place from here on, so that the message for Ctrl-C names the folder of the run in progress.
    arguments: dict[str, Any] = {}
    with command(lambda: _interrupted_message(arguments)):
        ray_options = _given(
            num_actors=num_actors,
            cpus_per_actor=cpus_per_actor,
            mode=None if mode is None else mode.value,
            runtime_env=_runtime_env(runtime_env, working_dir),
        )
        if ray_options and ray is None:
            flag = "working_dir" if working_dir else next(iter(ray_options))
            raise ValueError(f"--{flag.replace('_', '-')} needs --ray")

        vector_kwargs = _given(num_workers=num_workers, max_restarts=max_restarts, step_timeout=step_timeout)
        # A flag that was left out becomes None and is dropped, so that it does not win over the config file.
        flags = _given(
            env=env_ids or None,
            pad=pad or None,
            opponent=opponent,
            out=out,
            algo=algo,
            steps=steps,
            seed=seed,
            num_envs=num_envs,
            env_kwargs=parse_pairs("--env-kwarg", env_kwarg),
            wrappers=wrapper or None,
            hyperparameters=parse_pairs("--set", hyperparameter, paths=["ignore", "parts"]),
            mask_key=mask_key,
            architecture=architecture,
            vector_kwargs=vector_kwargs,
            eval_every=eval_every,
            eval_episodes=eval_episodes,
            eval_env_kwargs=parse_pairs("--eval-env-kwarg", eval_env_kwarg),
            eval_wrappers=eval_wrapper or None,
            eval_in_place=eval_in_place or None,
            init_from=init_from,
            max_lag=max_lag,
            save_replay=save_replay,
            trust=trust,
            log_info=log_info or None,
            stop_after=stop_after,
            resume=resume or None,
            exact_resume=exact_resume or None,
            progress=True,
        )
        with needed("learn-torch", "train"):
            from vecrt.learning.runs.config import configured
        arguments |= configured(config, flags)
        if "env" not in arguments:
            raise ValueError("give an ENV_ID, or a --config that has `env`")

        train_one = learning.train if ray is None else functools.partial(cluster.train, **ray_options)
        if seed is not None and seeds is not None:
            raise ValueError("give --seed or --seeds, not both")
        runs = [{}] if seeds is None else _for_seeds(seeds, arguments)
        with _connection(ray, nodes=num_actors or 2, cpus=cpus_per_actor or 1):
            for own_arguments in runs:
                arguments |= own_arguments
                if "out" in arguments:
                    train_one(**arguments)
                else:
                    _train_in_default_folder(train_one, arguments)
                print(f"saved the run in {arguments['out']}", file=sys.stderr)


def _interrupted_message(arguments: dict[str, Any]) -> str:
    has_begun = "out" in arguments and Path(arguments["out"], "run.json").exists()
    if not has_begun:
        return "interrupted before training began"
    return f"interrupted: what was learned is in {arguments['out']}; add --resume to go on"


def _runtime_env(text: str | None, working_dir: Path | None) -> dict[str, Any] | None:
    try:
        settings = json.loads(text or "{}")
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise ValueError(f"--runtime-env takes a JSON object, got {text!r:.80}")
    if working_dir is not None:
        settings["working_dir"] = str(working_dir)
    return settings or None


def _usual_folder(env: str | list[str]) -> Path:
    names = env if isinstance(env, list) else [env]
    joined = "-and-".join(names)
    safe_name = re.sub(r"[^\w-]+", "-", joined)
    return Path("runs", safe_name[:_LONGEST_NAME])


def _for_seeds(text: str, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """The arguments that differ from run to run."""
    words = [word.strip() for word in text.split(",")]
    are_numbers = all(word.isdecimal() for word in words)
    seeds = [int(word) for word in words] if are_numbers else []
    if not are_numbers or len(set(seeds)) < len(seeds):
        raise ValueError(f"--seeds takes different whole numbers, such as 0,1,2, got {text!r}")
    parent = Path(arguments.get("out") or f"{_usual_folder(arguments['env'])}-seeds")
    if (parent / "run.json").exists():
        raise FileExistsError(
            f"{parent} is one run, and --seeds needs a folder for several: choose another --out"
        )
    return [{"seed": seed, "out": parent / f"seed{seed}"} for seed in seeds]


def _train_in_default_folder(train_one: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """Set "out" to runs/ENV_ID, or if another seed has that, to a folder beside it."""
    from vecrt.learning.runs.folder import FolderTaken, RunFolder

    usual = RunFolder(_usual_folder(arguments["env"]))
    resumes = arguments.get("resume") or arguments.get("exact_resume")
    seed = arguments.get("seed", None if resumes else 0)
    own = RunFolder(f"{usual.path}-seed{seed}")

    def is_ours() -> bool | None:
        """Whether the usual folder is this seed's. None if it has no run yet."""
        if seed is None:
            return True
        if not usual.has_run:
            return None
        return usual.read_settings().seed == seed

    verdict = is_ours()  # Once, since another run may take the folder at any time.
    if verdict or (verdict is None and not (resumes and own.has_run)):
        arguments["out"] = usual.path
        try:
            return train_one(**arguments)
        except FolderTaken:
            if is_ours():
                raise
    arguments["out"] = own.path
    print(f"{usual.path} is another seed's, so this run is in {own.path}", file=sys.stderr)
    train_one(**arguments)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _connection(address: str | None, nodes: int, cpus: int) -> contextlib.AbstractContextManager[Any]:
    if address == "local":
        return cluster.local_cluster(nodes, cpus_per_node=cpus)
    if address is not None:
        from vecrt.cluster.connection import connect

        connect(address)
    return contextlib.nullcontext()


def evaluate(
    run: RunPath,
    episodes: Annotated[int, typer.Option(min=1)] = 100,
    seed: Annotated[int, typer.Option(min=0, help="Episode k starts from this seed plus k.")] = 0,
    max_steps: Annotated[int, typer.Option(min=1, help="An episode is cut after this many steps.")] = 100_000,
    best: Best = False,
    sample: Annotated[bool, typer.Option("--sample", help="Draw the actions from the policy.")] = False,
    opponent: Opponent = None,
    video: Annotated[Path | None, typer.Option(help="A folder for one video of each episode.")] = None,
    wrapper: Wrappers = None,
    num_workers: NumWorkers = None,
    num_envs: Annotated[int | None, typer.Option(min=1, show_default="the run's, and at most 16")] = None,
    env_kwarg: EnvKwargs = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Play episodes with a run's best actions, and report their return."""
    with command():
        result = learning.evaluate(
            run,
            episodes,
            seed=seed,
            max_steps=max_steps,
            num_workers=num_workers,
            num_envs=num_envs,
            trust=trust,
            best=best,
            sample=sample,
            opponent=opponent,
            video=video,
            wrapper=wrapper or (),
            env_kwargs=parse_pairs("--env-kwarg", env_kwarg),
        )
    if as_json:
        print(json.dumps(_for_json(result)))
        return
    print(_describe(result))
    for name, own in result.get("tasks", {}).items():
        print(f"{name}: {_describe(own)}")


def _describe(result: dict[str, Any]) -> str:
    line = "mean return {mean_return:.5g} (deviation {std_return:.3g}) over {episodes} episodes"
    if "wins" in result:
        line = "won {wins}, drew {draws}, lost {losses}; " + line
    if "env_return" in result:
        line += "; by the env's own count {env_return:.5g}"
    if "success_rate" in result:
        line += "; success rate {success_rate:.3g}"
    return line.format(**result)


def _for_json(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _for_json(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_for_json(part) for part in value]
    return value if math.isfinite(value) else None


def export(
    run: RunPath,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    best: Best = False,
    trust: Trust = False,
) -> None:
    """Write a run's policy as ONNX, from the env's observations to its actions."""
    with command():
        learning.export(run, file, best=best, trust=trust)
    print(f"wrote {file}", file=sys.stderr)


def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders that hold some.")
    ],
    metric: Annotated[
        str | None, typer.Option(help="A column of metrics.csv.", show_default="the return")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE.png", help="The plot.")] = Path("compare.png"),
) -> None:
    """Plot a metric's mean and spread over seeds, and print a table of its last values."""
    with command():
        with needed("learn", "compare"):
            from vecrt.learning.runs import comparing
        metric, groups = comparing.compare(runs, metric)
        comparing.plot(metric, groups, out)
    print(comparing.table(metric, groups))
    print(f"wrote {out}", file=sys.stderr)

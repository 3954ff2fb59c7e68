"""The settings and the state that a run starts from: new, from another run's agent, or resumed."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import pydantic_core

from vecrt.learning.agents.agent import State
from vecrt.learning.runs.folder import BEST, CHECKPOINT, RUN_SECTIONS, RunFolder
from vecrt.learning.runs.metrics import steps_done
from vecrt.learning.runs.parts import Parts
from vecrt.learning.runs.run import Start
from vecrt.learning.runs.schedule import Schedule
from vecrt.learning.runs.settings import Settings, validated

logger = logging.getLogger("vecrt")

_MAY_CHANGE = (
    *("steps", "device", "log_info", "init_from", "opponent"),
    *("eval_every", "eval_episodes", "eval_env_kwargs", "eval_wrappers", "eval_in_place"),
)
# With other values of these, the same weights would be another policy.
_OF_THE_WEIGHTS = (
    *("hidden_sizes", "activation", "graph_layers", "memory", "memory_size", "node_actions"),
    *("ignore", "parts", "guess_by", "normalize_observations"),
)


def new_run(given: dict[str, Any], parts: Parts) -> tuple[Settings, Start]:
    if "init_from" in given:
        settings, state = _from_another(Path(given["init_from"]), given, parts)
    else:
        settings = _spelled_out(given, parts)
        state = {}
    return settings, Start(state=state, schedule=Schedule(settings.steps))


def _spelled_out(fields: dict[str, Any], parts: Parts) -> Settings:
    settings = validated(Settings, fields)
    algorithm = parts.algorithm(settings)
    settings = settings.spelled_out(algorithm)
    plain = json.loads(json.dumps(settings.hyperparameters, default=pydantic_core.to_jsonable_python))
    read_back = dataclasses.replace(settings, hyperparameters=plain).spelled_out(algorithm)
    for name, value in read_back.hyperparameters.items():
        if value != settings.hyperparameters[name]:
            raise ValueError(
                f"`{name}` would be read back from run.json as {value!r:.60}: give its field an exact type"
            )
    return settings


def _from_another(path: Path, given: dict[str, Any], parts: Parts) -> tuple[Settings, State]:
    """Take another run's weights and moments. The optimizer, the schedules and the metrics begin anew."""
    if path.suffix == ".safetensors":
        folder = RunFolder(path.parent)
        file = path.name
    else:
        folder = RunFolder(path)
        file = CHECKPOINT
    theirs = folder.read_settings()
    fixed = {name: theirs.hyperparameters[name] for name in _OF_THE_WEIGHTS if name in theirs.hyperparameters}
    fields = {"algo": theirs.algo, "architecture": theirs.architecture, **given, "init_from": str(path)}
    settings = _spelled_out(fields | {"hyperparameters": fixed | given.get("hyperparameters", {})}, parts)
    for name, value in fixed.items():
        wanted = settings.hyperparameters[name]
        if wanted != (tuple(value) if isinstance(value, list) else value):
            raise ValueError(
                f"the agent of {path} has {name}={value!r}, so a run with {wanted!r} cannot start from it"
            )
    state = folder.read_checkpoint(file)
    kept = {
        name: arrays
        for name, arrays in state.items()
        if name not in RUN_SECTIONS and not name.endswith("optimizer")
    }
    return settings, kept


def resumed_run(
    folder: RunFolder, given: dict[str, Any], parts: Parts, is_exact: bool
) -> tuple[Settings, Start]:
    stored = folder.read_settings()
    settings = _resumed_settings(folder, stored, given, parts)
    state = folder.read_checkpoint()
    done = steps_done(state)
    if settings.steps < done and settings.steps != stored.steps:
        raise ValueError(
            f"the run in {folder.path} has done {done} steps already, and `steps` counts those too: "
            f"got {settings.steps}"
        )
    exact = None
    is_watched = True
    # A kill between writing the checkpoint and the exact file leaves the exact file one save behind.
    least = int(state["exact"]["earlier_steps"]) if "exact" in state else done
    found = folder.read_exact() if is_exact else None
    if found and steps_done(found[0]) >= least:
        state, transient, generators, *since_format_3 = found
        exact = transient, generators
        is_watched = since_format_3[0] if since_format_3 else False
    elif is_exact and done:
        logger.warning("this resume is not exact: %s was last saved without exact_resume", folder.path)
    history = state["metrics"]["steps"].tolist() if "metrics" in state else []
    steps_before, steps = [0, 0, *history][-2:]
    schedule = Schedule.of(state, stored.steps).with_total(settings.steps, int(steps), int(steps_before))
    return settings, Start(state=state, schedule=schedule, exact=exact, is_watched=is_watched)


def _resumed_settings(folder: RunFolder, stored: Settings, given: dict[str, Any], parts: Parts) -> Settings:
    fields = dataclasses.asdict(stored) | given | {"init_from": stored.init_from}
    if stored.env is None:  # Older formats have no name for an env class.
        fields["env"] = None
    for name in ("hyperparameters", "env_kwargs", "eval_env_kwargs"):
        fields[name] = getattr(stored, name) | fields[name]
    settings = validated(Settings, fields)
    _check_unchanged(folder, vars(stored), {**vars(settings), "hyperparameters": stored.hyperparameters})
    algorithm = parts.algorithm(settings)
    settings = settings.spelled_out(algorithm)
    _check_unchanged(folder, stored.spelled_out(algorithm).hyperparameters, settings.hyperparameters)
    return settings


def _check_unchanged(folder: RunFolder, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name, value in wanted.items():
        if name not in _MAY_CHANGE and value != stored[name]:
            raise ValueError(
                f"the run in {folder.path} has {name}={stored[name]!r}, so it cannot resume with {value!r}"
            )


def retire_best(folder: RunFolder, settings: Settings, steps: int) -> None:
    """Set the best checkpoint aside if a resume changes the env or the opponent for evaluations.

    The scores before and after such a change cannot be compared.
    """
    stored = folder.read_settings()
    path = folder.path / BEST
    has_changed = any(
        getattr(stored, name) != getattr(settings, name)
        for name in ("eval_env_kwargs", "eval_wrappers", "opponent")
    )
    if has_changed and path.exists():
        kept = path.replace(path.with_stem(f"best-until-{steps}"))
        logger.warning("the env or opponent for evaluations is new, so the best agent so far is in %s", kept)

"""What a run needs from inside an env's wrappers: the game's own score, and the moments that they learn."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import gymnasium
import numpy as np

from vecrt.learning.agents.agent import State
from vecrt.learning.agents.normalization import Moments, moments_from_state, moments_to_state
from vecrt.learning.runs.tasks import Tasks
from vecrt.worker.factories import Factory

Learned = dict[str, Moments]  # By a name such as "obs_rms.0", which counts from the innermost wrapper.

_MARK = "vecrt.watched"
_SECTION = "wrapper."


def watched(tasks: Tasks, learned: Learned, evaluates: bool = False) -> Tasks:
    """Return tasks whose envs start from `learned`, and have a `Watch` if one of them may need it."""
    is_alone = len(tasks) == 1
    return tasks.changed(
        lambda factory: functools.partial(_make_watched, factory, learned, evaluates, is_alone)
    )


def _make_watched(factory: Factory, learned: Learned, evaluates: bool, is_alone: bool) -> Any:
    env = factory()
    layers = layers_of(env)
    running = running_moments(layers)
    if running and not is_alone:
        env.close()
        raise ValueError(
            "a run of several envs cannot keep the moments of NormalizeObservation or NormalizeReward: leave "
            "those wrappers out, since the learners normalize by themselves"
        )
    if any(name.startswith("obs_rms") for name in learned.keys() - running.keys()):
        env.close()
        raise ValueError(
            "the agent was trained behind NormalizeObservation, so this env needs that wrapper too"
        )
    if is_alone:
        needs_watch = bool(running or _counter(layers) or _life_layers(layers))
    else:
        needs_watch = isinstance(env, gymnasium.Env)
    if not needs_watch:
        return env
    watch = Watch(env)
    watch.learned_moments = learned
    if evaluates:
        watch.begin_evaluation(learned)
    return watch


def is_watched(envs: Any) -> bool:
    return _MARK in envs.metadata


def layers_of(env: Any) -> list[Any]:
    """The wrappers, from the innermost on."""
    layers: list[Any] = []
    while isinstance(env, gymnasium.Wrapper):
        layers.insert(0, env)
        env = env.env
    return layers


def running_moments(layers: Sequence[Any]) -> dict[str, Any]:
    """Find the running statistics of `NormalizeObservation`, `NormalizeReward` and wrappers like them."""
    found: dict[str, Any] = {}
    for attribute in ("obs_rms", "return_rms"):
        own = [vars(layer)[attribute] for layer in layers if vars(layer).get(attribute) is not None]
        for number, each in enumerate(own):
            if not isinstance(each, dict):
                found[f"{attribute}.{number}"] = each
                continue
            for key, part in each.items():  # For the parts of a Dict observation.
                found[f"{attribute}.{number}.{quote(str(key), safe='')}"] = part
    fields = "count", "mean", "var", "update"
    return {name: each for name, each in found.items() if all(hasattr(each, field) for field in fields)}


def _counter(layers: Sequence[Any]) -> Any:
    """The innermost wrapper that counts each episode's return and length, or None."""
    for layer in layers:
        if isinstance(layer, gymnasium.wrappers.RecordEpisodeStatistics):
            return layer
        if {"rewards", "needs_reset"} <= vars(layer).keys():  # Stable-Baselines3's `Monitor`.
            return layer
    return None


def _life_layers(layers: Sequence[Any]) -> list[Any]:
    """The wrappers that end an episode when a life is lost."""
    return [
        each for each in layers if "was_real_done" in vars(each) or vars(each).get("terminal_on_life_loss")
    ]


class Watch(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The outermost wrapper of a run's env.

    It reports the env's own count of an episode that an outer wrapper cuts. In an evaluation it holds the
    wrappers' moments still, and makes an episode of a whole game where training made one of each life.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.metadata = {**env.metadata, _MARK: True}
        layers = layers_of(env)
        self._running = running_moments(layers)
        self._counter = _counter(layers)
        # `EpisodicLifeEnv` goes on with the game when it is reset. `AtariPreprocessing` begins a new one.
        self._lives = next((each for each in _life_layers(layers) if "was_real_done" in vars(each)), None)
        self._first_lives = [each for each in _life_layers(layers) if each is not self._lives]
        self._evaluates = False
        self._moments_of_training: Learned = {}

    @property
    def learned_moments(self) -> Learned:
        return {
            name: Moments(float(running.count), np.array(running.mean), np.array(running.var))
            for name, running in self._running.items()
        }

    @learned_moments.setter
    def learned_moments(self, learned: Learned) -> None:
        for name in learned.keys() & self._running.keys():
            running = self._running[name]
            (rows, mean, variance) = learned[name]
            if np.shape(mean) != np.shape(running.mean):
                raise ValueError(
                    f"the run's observations had the shape {np.shape(mean)}, not {np.shape(running.mean)}"
                )
            running.count = float(rows)
            running.mean = np.array(mean)
            running.var = np.array(variance)

    def begin_evaluation(self, learned: Learned) -> None:
        self._evaluates = True
        self._moments_of_training = self.learned_moments
        self.learned_moments = learned
        for name in learned.keys() & self._running.keys():
            self._running[name].update = _learn_nothing
        for layer in self._first_lives:
            layer.terminal_on_life_loss = False

    def end_evaluation(self) -> None:
        self._evaluates = False
        self.learned_moments = self._moments_of_training
        for running in self._running.values():
            vars(running).pop("update", None)
        for layer in self._first_lives:
            layer.terminal_on_life_loss = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if self._lives is not None and (self._evaluates or seed is not None):
            self._lives.was_real_done = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        game_goes_on = self._lives is not None and not self._lives.was_real_done
        # Any step of an evaluation may be the last, by its `max_steps`.
        may_end = self._evaluates or ((terminated or truncated) and not game_goes_on)
        if may_end and self._counter is not None and "episode" not in info:
            info = {**info, "episode": self._count()}
        if self._evaluates and terminated and game_goes_on:
            terminated = False
            if not truncated:
                observation, _ = self.env.reset()  # As in training, which may press FIRE there.
        return observation, reward, terminated, truncated, info

    def _count(self) -> dict[str, Any]:
        counter = self._counter
        if "rewards" in vars(counter):
            return {"r": float(sum(counter.rewards)), "l": len(counter.rewards)}
        return {"r": float(counter.episode_returns), "l": counter.episode_lengths}


def _learn_nothing(values: Any) -> None:
    pass


@contextlib.contextmanager
def evaluating(envs: Any, learned: Learned) -> Iterator[None]:
    """Put the envs that training uses into evaluation mode for the length of the block."""
    if is_watched(envs):
        envs.call("begin_evaluation", learned)
    try:
        yield
    finally:
        if is_watched(envs) and not envs.closed:
            envs.call("end_evaluation")


def pooled(parts: Sequence[Learned]) -> Learned:
    """Merge the moments of all envs. The count is the mean one, since each env goes on from the result."""
    if not parts:
        return {}
    merged = {name: functools.reduce(Moments.merge, [part[name] for part in parts]) for name in parts[0]}
    return {name: each._replace(rows=each.rows / len(parts)) for name, each in merged.items()}


def to_state(learned: Learned) -> State:
    return moments_to_state(_SECTION, learned)


def from_state(state: State) -> Learned:
    return moments_from_state(_SECTION, state)

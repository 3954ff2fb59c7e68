"""Collecting transitions from any vector env, in any autoreset mode."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecrt.acting.actor import Actor
from vecrt.acting.assembly import assemble
from vecrt.acting.counting import EpisodeCounter
from vecrt.acting.loop import act_until_done
from vecrt.acting.policy import Context, Policy, check_policy
from vecrt.acting.rolling import RolloutJob, RolloutSpec, checked_info_keys
from vecrt.acting.state import Carried
from vecrt.batching import events
from vecrt.batching.layout import Layout
from vecrt.batching.masks import MaskReader
from vecrt.batching.rollouts import Rollout
from vecrt.supervisor.checks import check_count
from vecrt.vector.base import Base, supervised
from vecrt.vector.stepping import SteppedEnvs


class _Function(Policy):
    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = function

    def act(self, observations: Any, context: Context) -> Any:
        return self._function(observations, context.masks)


class Collector:
    """Resets `envs` with `seed`, and then takes up each rollout where the last one stopped.

    Args:
        envs: Any vector env, in any autoreset mode.
        seed: For the first reset.
        mask_key: The key, of the info or of a Dict observation, that says which actions are legal.

    Attributes:
        carried: What the agent keeps for these envs from one rollout to the next.
    """

    def __init__(
        self, envs: VectorEnv[Any, Any, Any], seed: int | None = None, mask_key: str | None = None
    ) -> None:
        inner = envs.unwrapped
        if not getattr(inner, "copy", True):
            raise ValueError("rollouts keep the observations, so the vector env needs copy=True")
        self._device = getattr(inner, "_device", None) if isinstance(inner, Base) else None
        if self._device and isinstance(inner, Base) and inner._plan.packed:
            raise ValueError(
                'a Collector cannot keep PyG batches: pass graphs="instances", or use `envs.rollout`'
            )
        if isinstance(inner, Base):
            supervised(Base._prepare_masks)(inner, mask_key)
        self._envs = SteppedEnvs(envs, seed)
        self._action_layout = Layout(envs.single_action_space, "actions")
        self._counter = EpisodeCounter(envs.num_envs, self._envs.has_agents)
        self._policy_carried = Carried.nothing(envs.num_envs)
        self._mask_key = mask_key
        self.carried: Any = None
        if mask_key is not None:  # A wrong key fails here.
            spaces = envs.single_observation_space, envs.single_action_space
            MaskReader(mask_key, *spaces, None, self._policy_carried.stale).read(self._envs.last)

    @property
    def starts(self) -> np.ndarray:
        """True for each row whose present observation follows no step of an episode that goes on."""
        return events.has(self._envs.last.events, events.FRESH | events.VOID)

    @property
    def transient(self) -> tuple[Any, ...]:
        """The state to pickle beside a snapshot of the envs. Restore the envs before setting this."""
        return self._envs.last, self._counter, self._policy_carried, self.carried

    @transient.setter
    def transient(self, values: tuple[Any, ...]) -> None:
        self._envs.last, self._counter, self._policy_carried, self.carried = values
        self._envs.note_place()

    def collect(
        self, act: Policy | Callable[[Any, Any], Any], steps: int, *, info_keys: Sequence[str] = ()
    ) -> Rollout:
        """Take `steps` steps with a `vecrt.Policy`, or with a function `act(observations, masks)`."""
        check_policy(act)
        check_count("steps", steps, 1, optional=False)
        policy = act if isinstance(act, Policy) else _Function(act)
        envs = self._envs
        envs.check_place()
        resets_at_once = envs.mode is not AutoresetMode.NEXT_STEP
        spec = RolloutSpec(
            envs.layout,
            self._action_layout,
            steps,
            resets_at_once,
            checked_info_keys(info_keys),
            takes_turns=envs.takes_turns,
        )
        carried = self._policy_carried.for_call(policy, self._mask_key)
        actor = Actor(
            policy, envs.layout, self._action_layout, carried, self._device, takes_turns=envs.takes_turns
        )
        size = len(carried.stale)
        recording = spec.new_recording(size)
        try:
            act_until_done(envs, actor, RolloutJob(spec, envs, actor, recording, self._device))
        except BaseException:
            self._counter.forget(slice(0, size))
            self._policy_carried = Carried.nothing(size)
            raise
        finally:
            envs.note_place()
        self._policy_carried = actor.carried()
        rollout = assemble(
            spec, recording, self._counter, actor.first_state(recording), carried, self._policy_carried
        )
        return self._device.rollout(envs.layout, rollout) if self._device else rollout

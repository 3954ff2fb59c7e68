"""Callers and envs that use CUDA. Each runs in a new process, since the order of first uses is the point."""

import pytest

from tests.checks import run_script

pytestmark = pytest.mark.gpu

PRELUDE = """
    import sys, warnings
    import numpy as np, torch, vecrt
    from tests.envs import Counter, counters, fault

    warnings.filterwarnings("ignore", "vecrt starts workers clean")

    def use_gpu():
        return torch.ones(3, device="cuda").sum().item()
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_caller_that_holds_the_gpu_steps_and_restarts_its_envs(when, tmp_path):
    source = """
    import logging
    logging.disable()
    if sys.argv[1] == "before":
        use_gpu()
    with vecrt.AsyncVectorEnv(counters(4), num_workers=2, max_restarts=1, device="cuda") as envs:
        envs.reset()
        use_gpu()
        envs.step(fault(4, 0, "kill"))
        print(envs.step(np.zeros(4, int))[0][:, 2].tolist(), use_gpu())
    """
    assert run_script(tmp_path, PRELUDE + source, when) == "[0, 0, 2, 2] 3.0\n"


@pytest.mark.parametrize("caller", ["uses it first", "never uses it"])
@pytest.mark.parametrize("place", ["constructor", "reset", "step"])
def test_an_env_may_first_use_cuda_anywhere(place, caller, tmp_path):
    source = """
    place = sys.argv[1]

    class OnGpu(Counter):
        def __init__(self):
            super().__init__()
            self.use("constructor")

        def use(self, here):
            if here == place:
                self.gain = use_gpu()

        def reset(self, **arguments):
            self.use("reset")
            return super().reset(**arguments)

        def step(self, action):
            self.use("step")
            return super().step(action)

    if sys.argv[2] == "uses it first":
        use_gpu()

    def rewards(context):
        with vecrt.AsyncVectorEnv([OnGpu] * 2, num_workers=2, context=context) as envs:
            envs.reset()
            return [envs.step(np.zeros(2, int))[1].tolist() for _ in range(2)]

    try:
        print(rewards(None))
    except RuntimeError as error:
        print('context="forkserver"' in error.__notes__[-1], rewards("forkserver"))
    """
    # A forked worker that has results cannot be started again without losing its episodes.
    advised = "True " if (place, caller) == ("step", "uses it first") else ""
    assert run_script(tmp_path, PRELUDE + source, place, caller) == advised + "[[3.0, 3.0], [3.0, 3.0]]\n"


def test_several_mujoco_cameras_on_egl_share_a_worker(tmp_path):
    source = """
    import gymnasium

    def make():
        env = gymnasium.make("InvertedPendulum-v5", render_mode="rgb_array", width=64, height=64)
        return gymnasium.wrappers.AddRenderObservation(env)

    def film(workers):
        with vecrt.AsyncVectorEnv([make] * 3, num_workers=workers) as envs:
            envs.reset(seed=0)
            return [envs.step(np.float32([[-1], [0], [1]]))[0] for _ in range(4)][-1]

    shared, apart = film(1), film(3)
    print((shared == apart).all(), shared.any(), (shared[0] != shared[2]).any())
    """
    assert run_script(tmp_path, PRELUDE + source, env={"MUJOCO_GL": "egl"}) == "True True True\n"


@pytest.mark.parametrize("where", ["caller", "workers"])
def test_a_gpu_policy_rolls_out_with_its_latest_weights(where, tmp_path):
    source = """
    network = torch.nn.Linear(4, 2, device="cuda")
    context = "forkserver" if sys.argv[1] == "workers" else None
    settings = {"device": "cuda", "num_workers": 2, "context": context}
    with vecrt.make_vec("CartPole-v1", 4, vector_kwargs=settings) as envs:
        envs.reset(seed=0)
        for action in (0, 1):
            network.bias.data = 1e3 * torch.eye(2, device="cuda")[action]
            actions = envs.rollout(lambda batch: network(batch).argmax(1), 3, where=sys.argv[1]).actions
            print(actions.device.type, actions.unique().tolist())
    """
    assert run_script(tmp_path, PRELUDE + source, where) == "cuda [0]\ncuda [1]\n"

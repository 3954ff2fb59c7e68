"""An env whose observation space is derived from its fields, and whose camera draws into the batch."""

import enum
from typing import Annotated

import gymnasium
import numpy as np

import vecrt


class Heading(enum.Enum):
    WEST = -1
    EAST = 1


class Rover(vecrt.SensorEnv):
    action_space = gymnasium.spaces.Discrete(2)
    observation_format = "dict"

    charge: Annotated[int, vecrt.Observable(stack=3)]
    place: Annotated[vecrt.Vector2, vecrt.Observable(name="xy")]
    heading: Annotated[Heading, vecrt.Observable()]

    @vecrt.Observable()
    @property
    def low(self) -> bool:
        return self.charge < 5

    def sensors(self):
        return [vecrt.ImageSensor("camera", (48, 64, 3), self.draw)]

    def draw(self, pixels):
        pixels[...] = 0
        pixels[24, 32 + int(self.place.x)] = 255

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.charge, self.place, self.heading = 20, vecrt.Vector2(0, 0), Heading.EAST
        return self.observe(), {}

    def step(self, action):
        self.heading = Heading.EAST if action else Heading.WEST
        self.place = self.place._replace(x=self.place.x + self.heading.value)
        self.charge -= 1
        return self.observe(), float(self.heading.value), self.charge == 0, False, {}


if __name__ == "__main__":
    with vecrt.AsyncVectorEnv([Rover] * 4) as envs:
        envs.reset(seed=0)
        observations, *_ = envs.step(np.array([0, 1, 1, 0]))
        for name, batch in observations.items():
            print(name, batch.shape, "" if name == "camera" else batch[0])

"""The public name of the adapter for Stable-Baselines3."""

from vecrt.adapters.sb3 import SubprocVecEnv

__all__ = ["SubprocVecEnv"]

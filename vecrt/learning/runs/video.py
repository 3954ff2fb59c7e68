"""One video file for each episode of an evaluation."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from vecrt.learning.extras import needed
from vecrt.vector.lockstep import AsyncVectorEnv


class Videos:
    """Files are named by the episode's number, from 0. None is overwritten."""

    def __init__(self, envs: AsyncVectorEnv, folder: str | os.PathLike[str], episodes: int) -> None:
        with needed("video", "video"):
            import imageio_ffmpeg
        if envs.render_mode != "rgb_array":
            raise ValueError(f"a video needs an env with render_mode='rgb_array', got {envs.render_mode!r}")
        self._envs, self._write = envs, imageio_ffmpeg.write_frames
        self._paths = [Path(folder).absolute() / f"episode-{number:04}.mp4" for number in range(episodes)]
        for path in filter(Path.exists, self._paths):
            raise FileExistsError(f"{path} is there already: choose another folder for the videos")
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._open: dict[int, tuple[int, Any]] = {}  # By env: its episode, and the writer.

    def add(self, playing: np.ndarray) -> None:
        """Add a frame for each env that has an episode's number here, and not -1."""
        envs = (playing >= 0).nonzero()[0].tolist()
        for env, frame in zip(envs, self._envs.get_attr("render", envs)):
            if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8 or frame.shape[2:] != (3,):
                raise ValueError(f"`render` of env {env} must return a uint8 RGB image, got {frame!r:.60}")
            frame = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)])  # As H.264 needs.
            if env not in self._open or self._open[env][0] != playing[env]:
                self._finish(env)
                fps = self._envs.metadata.get("render_fps") or 30
                writer = self._write(
                    str(self._paths[playing[env]]), frame.shape[1::-1], fps=fps, macro_block_size=2
                )
                writer.send(None)
                self._open[env] = playing[env], writer
            self._open[env][1].send(np.ascontiguousarray(frame))

    def _finish(self, env: int) -> None:
        if env in self._open:
            self._open.pop(env)[1].close()

    def close(self) -> None:
        for env in list(self._open):
            self._finish(env)

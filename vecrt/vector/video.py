"""One video file for each episode of a list."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from vecrt.system.extras import needed
from vecrt.vector.base import Base


class Videos:
    """Files are named by the episode's number, from 0. None that was there before is overwritten."""

    def __init__(self, envs: Base, folder: str | os.PathLike[str], episodes: int) -> None:
        with needed("video", "video"):
            import imageio_ffmpeg
        if envs.render_mode != "rgb_array":
            raise ValueError(f"a video needs an env with render_mode='rgb_array', got {envs.render_mode!r}")
        self._envs = envs
        self._write_frames = imageio_ffmpeg.write_frames
        self._paths = [Path(folder).absolute() / f"episode-{number:04}.mp4" for number in range(episodes)]
        if taken := [path for path in self._paths if path.exists()]:
            raise FileExistsError(f"{taken[0]} is there already: choose another folder for the videos")
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._writers: dict[int, Any] = {}  # By episode.

    def add_frames(self, episodes: dict[int, int]) -> None:
        """`episodes` has, for some envs, the number of the episode that each is playing."""
        frames = self._envs.get_attr("render", list(episodes))
        for (env, number), frame in zip(episodes.items(), frames):
            if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8 or frame.shape[2:] != (3,):
                raise ValueError(f"`render` of env {env} must return a uint8 RGB image, got {frame!r:.60}")
            frame = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)])  # As H.264 needs.
            if number not in self._writers:
                height, width, _ = frame.shape
                fps = self._envs.metadata.get("render_fps") or 30
                writer = self._write_frames(
                    str(self._paths[number]), (width, height), fps=fps, macro_block_size=2
                )
                writer.send(None)
                self._writers[number] = writer
            self._writers[number].send(np.ascontiguousarray(frame))

    def finish(self, number: int) -> None:
        """If that episode is played again, its file is written anew."""
        if number in self._writers:
            self._writers.pop(number).close()

    def close(self) -> None:
        for number in list(self._writers):
            self.finish(number)

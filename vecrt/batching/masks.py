"""Legal actions, as envs report them in their infos."""

from typing import Any

import numpy as np


def read_masks(infos: dict[str, Any], key: str, masks: np.ndarray) -> np.ndarray:
    """Return `masks` with the rows of the envs whose info has `key`. A short mask is padded with false."""
    masks = masks.copy()
    if key not in infos:
        return masks
    values, envs = infos[key], infos[f"_{key}"].nonzero()[0]
    if values.dtype != object and values.shape == masks.shape and _is_binary(values):
        masks[envs] = values[envs]
        return masks
    for env in envs:
        mask = np.hstack(values[env]) if isinstance(values[env], tuple) else np.asarray(values[env])
        if mask.ndim != 1 or len(mask) > masks.shape[1] or not _is_binary(mask):
            raise ValueError(
                f"info[{key!r}] of env {env}: expected a mask of up to {masks.shape[1]} actions, "
                f"each 0 or 1, got {values[env]!r:.80}"
            )
        masks[env] = False
        masks[env, : len(mask)] = mask
    return masks


def _is_binary(mask: np.ndarray) -> bool:
    """A list of the legal actions would otherwise pass for a mask."""
    return mask.dtype == np.bool_ or (mask.dtype.kind in "iuf" and bool(((mask == 0) | (mask == 1)).all()))

"""pygame's surfaces, which may hold state, and its handles, which do not."""

import sys
import zlib
from typing import Any

_HANDLES = ("Clock", "Font", "Window", "Sound", "Channel")


def is_surface(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("pygame"), "Surface", None)


def is_window(value: Any) -> bool:
    return is_surface(value) and value is sys.modules["pygame"].display.get_surface()


def is_handle(value: Any) -> bool:
    return type(value).__module__.startswith("pygame") and type(value).__name__ in _HANDLES


def reduce(surface: Any) -> tuple[Any, ...]:
    palette = [tuple(colour) for colour in surface.get_palette()] if surface.get_bitsize() == 8 else None
    key = surface.get_colorkey()
    colour_key = None if key is None else tuple(key)
    settings = palette, colour_key, surface.get_alpha(), tuple(surface.get_clip())
    if surface.get_parent() is not None:
        place = (*surface.get_offset(), *surface.get_size())
        return make_subsurface, (surface.get_parent(), place, settings)
    form = surface.get_size(), surface.get_flags(), surface.get_bitsize(), surface.get_masks()
    return make_surface, (form, pixels_of(surface), settings)


def pixels_of(surface: Any) -> tuple[int, bytes]:
    """The length of a row in bytes, and all rows, compressed."""
    return surface.get_pitch(), zlib.compress(surface.get_buffer().raw, 1)


def put_pixels(surface: Any, pixels: tuple[int, bytes]) -> None:
    pitch, compressed = pixels
    data = zlib.decompress(compressed)
    buffer, width = surface.get_buffer(), surface.get_width() * surface.get_bytesize()
    if pitch == surface.get_pitch():
        buffer.write(data)
        return
    for row in range(surface.get_height()):
        buffer.write(data[row * pitch :][:width], row * surface.get_pitch())


# Stored snapshots name the functions from here on.


def make_surface(form: tuple[Any, ...], pixels: tuple[int, bytes], settings: tuple[Any, ...]) -> Any:
    import pygame

    size, flags, depth, masks = form
    _, _, _, alpha_mask = masks
    blending = flags & pygame.SRCALPHA if alpha_mask else 0
    surface = pygame.Surface(size, 0, 8) if depth == 8 else pygame.Surface(size, blending, depth, masks)
    put_pixels(surface, pixels)
    return _with_settings(surface, *settings)


def make_subsurface(parent: Any, place: tuple[int, ...], settings: tuple[Any, ...]) -> Any:
    return _with_settings(parent.subsurface(place), *settings)


def _with_settings(surface: Any, palette: Any, key: Any, alpha: int | None, clip: tuple[int, ...]) -> Any:
    if palette:
        surface.set_palette(palette)
    surface.set_colorkey(key)
    if alpha != surface.get_alpha():
        surface.set_alpha(alpha)
    surface.set_clip(clip)
    return surface

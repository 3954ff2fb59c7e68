"""Spaces as bytes: layouts, the write adapter, graphs and infos. Nothing here starts a process."""

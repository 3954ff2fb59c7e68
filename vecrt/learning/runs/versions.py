"""The versions of the packages that a run's results depend on."""

import contextlib
import dataclasses
import importlib.metadata
import platform

import vecrt
from vecrt.learning.runs.settings import Settings

_PACKAGES = (
    *("numpy", "gymnasium", "torch", "torch-geometric", "ray"),
    *("pettingzoo", "mujoco", "ale-py", "box2d", "box2d-py", "pygame", "pygame-ce"),
)


def with_versions(settings: Settings, steps: int) -> Settings:
    """Record the versions. A resume after `steps` adds only the versions that have changed."""
    names = [*settings.env_names, settings.architecture, settings.algo, *settings.wrappers]
    modules = []
    for name in names:
        if name and ":" in name.partition("(")[0]:  # A wrapper's arguments may have colons of their own.
            module = name.partition(":")[0]
            modules.append(module.partition(".")[0])
    found = {"python": platform.python_version(), "vecrt": vecrt.__version__}
    for package in (*_PACKAGES, *modules):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
            found.setdefault(package.replace("_", "-"), importlib.metadata.version(package))
    if not steps:
        return dataclasses.replace(settings, versions=found)
    known = dict(settings.versions)
    for later in settings.later_versions.values():
        known |= later
    changed = {name: version for name, version in found.items() if known.get(name) != version}
    later_versions = dict(settings.later_versions)
    if changed:
        later_versions[str(steps)] = changed
    return dataclasses.replace(settings, later_versions=later_versions)

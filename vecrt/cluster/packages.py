"""Sending the local folders of a `runtime_env` to the cluster. Ray itself does that only in `ray.init`."""

import copy
import os
import tempfile
from typing import Any

from ray._private.runtime_env import packaging
from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
from ray._private.runtime_env.working_dir import upload_working_dir_if_needed
from ray.experimental import internal_kv


class Packages:
    """The folders as they were at the start, so that a replacement runs the same code.

    Attributes:
        runtime_env: With a URI in place of each folder.
    """

    def __init__(self, runtime_env: dict[str, Any] | None) -> None:
        given = dict(runtime_env or {})
        settings = {name: copy.copy(value) for name, value in given.items()}
        reads_gitignore = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1"
        with tempfile.TemporaryDirectory() as scratch:
            settings = upload_py_modules_if_needed(settings, reads_gitignore, scratch)
            settings = upload_working_dir_if_needed(settings, reads_gitignore, scratch)
        settings.pop("excludes", None)
        self.runtime_env = settings or None
        uris = [settings.get("working_dir") or "", *(settings.get("py_modules") or ())]
        self._contents = {uri: internal_kv._internal_kv_get(uri) for uri in uris if uri.startswith("gcs://")}

    def renew(self) -> None:
        """Before an actor starts. Ray deletes a package that no job names after ten minutes."""
        for uri, contents in self._contents.items():
            packaging.pin_runtime_env_uri(uri)
            if contents and not packaging.package_exists(uri):
                packaging.upload_package_to_gcs(uri, contents)

"""Builds the compiled core. Without a compiler the install goes on, and vecrt runs in Python alone."""

import os
from glob import glob

import numpy
from setuptools import Extension, setup

core = Extension(
    "vecrt._core",
    sources=sorted(glob("core/*.c")),
    depends=["core/core.h"],
    include_dirs=[numpy.get_include()],
    optional=not os.environ.get("VECRT_REQUIRE_CORE"),
)
setup(ext_modules=[core])

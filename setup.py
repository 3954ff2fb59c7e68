"""Builds the compiled core. Without a compiler the install goes on, and vecrt runs in Python alone."""

import numpy
from setuptools import Extension, setup

setup(ext_modules=[Extension("vecrt._core", ["vecrt/_core.c"], [numpy.get_include()], optional=True)])

"""Letting the envs of one worker wait at the same time: on threads, or on an event loop."""

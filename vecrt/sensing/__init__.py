"""Observations that an env writes in place: sensors, stacking, `Observable` and `SensorEnv`."""

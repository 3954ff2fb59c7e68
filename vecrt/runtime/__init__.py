"""Groups of envs in worker processes: shared memory, signalling and supervision."""

"""What runs beside the envs: the loop, and one record for each env."""

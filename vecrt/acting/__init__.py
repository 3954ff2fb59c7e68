"""Running a policy on envs, wherever both are: the one loop, and what it keeps and records."""

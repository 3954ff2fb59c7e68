"""Training into a run folder, and using what it holds."""

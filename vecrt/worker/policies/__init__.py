"""Copying a policy to the workers, so that it acts there as it would in the caller."""

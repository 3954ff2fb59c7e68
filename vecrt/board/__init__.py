"""What the caller and the workers share: the memory for actions and results, and their messages."""

"""What runs in the caller: orders, restarts and starting workers."""

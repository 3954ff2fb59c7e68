"""The algorithms, in NumPy. They reach their networks through `Architecture`."""

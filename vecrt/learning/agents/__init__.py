"""The algorithms, which need only NumPy. They reach their networks through `Architecture`."""

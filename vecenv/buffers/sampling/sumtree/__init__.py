"""The sum tree behind prioritized draws, with its kernels in NumPy and in numba."""

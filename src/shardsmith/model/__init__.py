"""The transformer and its kernels. Knows nothing of ranks."""

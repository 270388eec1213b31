"""The typed settings, the files that hold them, and where each value came from."""

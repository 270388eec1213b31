"""A package for each trainer, ours included, and the code that loads, exports and runs a job for any of them."""

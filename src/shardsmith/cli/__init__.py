"""The command line. Each command reads its arguments, makes one call to `api`, and prints the outcome.

A command's docstring is its text in `--help`. It imports what it needs when it runs, so that `--help` is instant.
"""

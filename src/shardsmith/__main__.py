"""Runs the command line for `python -m shardsmith`."""

from shardsmith.cli.main import main

main()

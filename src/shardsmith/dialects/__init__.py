"""Reads and writes config files."""

"""Imported by a fork server, this makes a tiny model's export take several files."""

from shardsmith.checkpoint import exporting

exporting.FILE_BYTES = 30_000

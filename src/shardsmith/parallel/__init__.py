"""Applies a layout to a plain model: one file per dimension."""

"""Saving and loading, under names that no layout changes."""

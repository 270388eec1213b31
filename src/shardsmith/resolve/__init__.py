"""Turns what the user gave into a job with nothing left open: its model, data, devices and starting checkpoint."""

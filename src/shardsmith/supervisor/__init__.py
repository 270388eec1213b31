"""Keeps a run alive: follows its ranks, feeds the loggers, restarts it after a fault, and submits and requeues it."""

"""The functions in which a step spends its time."""

"""The trainer that runs any program, from a template of its arguments."""

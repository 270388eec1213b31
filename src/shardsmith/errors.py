"""The two ways a command can fail. The command line turns them into exit statuses 2 and 1."""


class InputError(Exception):
    """Something that the user gave is wrong. The message names it and says what to do."""


class RunError(Exception):
    """The input was acceptable, but the work failed."""


class OutOfMemoryError(RunError):
    """A rank needed more memory than its device, or `cluster.memory_limit_gib`, allows."""

"""Whether a script's trials may be forks of a process that has imported its libraries once."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from shardsmith.config.settings import AnyConfig
from shardsmith.trainers.common.launch import script_of

# Source code that changes the environment or the import path, and so may change what a later import does.
_PREPARES_IMPORTS = re.compile(r"environ(\[[^]]*\]\s*=[^=]|\.(setdefault|update))|putenv|sys\.path|load_dotenv")


def _is_our_python(python: str) -> bool:
    """Return whether a Python is ours under another name, as `python3` beside `python` is."""
    theirs = Path(python)
    ours = Path(sys.executable)
    return theirs.parent == ours.parent and theirs.resolve() == ours.resolve()


def may_preload(config: AnyConfig, source: str, libraries: Iterable[str]) -> bool:
    """Return whether a script with this source would import these libraries just as our own Python does."""
    backend = config.backend
    has_own_python = backend.python and not _is_our_python(backend.python)
    has_own_environment = has_own_python or backend.setup or "PYTHONPATH" in backend.env or config.cluster.is_remote
    has_own_libraries = any((script_of(config).parent / name).exists() for name in libraries)
    return not (has_own_environment or has_own_libraries or _PREPARES_IMPORTS.search(source))

"""Whether a script's trials may be forks of a process that has imported its libraries once."""

import re
from collections.abc import Iterable

from shardsmith.config.settings import AnyConfig
from shardsmith.trainers.common.launch import script_of

# Source code that changes the environment or the import path, and so may change what a later import does.
_PREPARES_IMPORTS = re.compile(r"environ(\[[^]]*\]\s*=[^=]|\.(setdefault|update))|putenv|sys\.path|load_dotenv")


def may_preload(config: AnyConfig, source: str, libraries: Iterable[str]) -> bool:
    """Return whether a script with this source would import these libraries just as our own Python does."""
    backend = config.backend
    has_own_environment = backend.python or backend.setup or "PYTHONPATH" in backend.env or config.cluster.is_remote
    has_own_libraries = any((script_of(config).parent / name).exists() for name in libraries)
    return not (has_own_environment or has_own_libraries or _PREPARES_IMPORTS.search(source))

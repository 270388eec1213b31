"""`python start.py ORDERS SCRIPT ARGUMENT...` runs a script or a module as Python would, with the hooks in place."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path


def main() -> None:
    words = sys.argv[1:]
    rank_flags = [words.pop(0)] if words[0].startswith("--local") else []  # which DeepSpeed's launcher puts first
    orders, entrypoint, *arguments = words

    package = Path(__file__).resolve().parent
    users_path = [folder for folder in sys.path if Path(folder).resolve() != package]
    sys.path[:] = [*users_path, str(package.parent)]
    hooks = import_module(f"{package.name}.hooks")

    is_script = Path(entrypoint).is_file()
    first_folder = Path(entrypoint).resolve().parent if is_script else Path.cwd()
    sys.path[:] = [str(first_folder), *users_path]
    sys.argv = [entrypoint, *rank_flags, *arguments]
    hooks.install(json.loads(orders))
    if is_script:
        runpy.run_path(entrypoint, run_name="__main__")
    else:
        runpy.run_module(entrypoint, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()

"""Protects the user's files from `-o`, which replaces only what the same command wrote and nobody has edited."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardsmith.errors import InputError
from shardsmith.files import cache_folder


def _receipt(command: str, path: Path) -> Path:
    """Return the path of the empty file whose existence shows that `command` wrote what `path` now holds.

    Receipts are kept in the cache, since JSON and CSV have no room for a mark.
    """
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(command.encode()))
    return cache_folder() / "outputs" / digest.hexdigest()[:32]


def not_replaceable_error(path: Path, command: str) -> InputError:
    """Build the error for a file that `command` may not replace."""
    return InputError(
        f"{path} is there already, and not as `{command}` wrote it. Choose another name, or pass --force."
    )


def check_replaceable(command: str, paths: Collection[Path | None], force: bool) -> None:
    """Refuse a path that is a folder or, without `force`, a file with content that `command` did not write."""
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        if force:
            continue
        has_content = path.is_file() and path.stat().st_size > 0
        if has_content and not _receipt(command, path).exists():
            raise not_replaceable_error(path, command)


@contextmanager
def writing(command: str, paths: Collection[Path | None], force: bool) -> Iterator[None]:
    """Guard a block that writes `paths`: check beforehand that they may be replaced, and leave receipts afterwards."""
    check_replaceable(command, paths, force)
    yield
    with suppress(OSError):  # without a receipt, the next time takes --force
        for path in filter(None, paths):
            receipt = _receipt(command, path)
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()

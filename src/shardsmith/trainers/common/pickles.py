"""Reads the plain values in another trainer's checkpoint, without torch and without running any of its code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any


class Inert:
    """Stands for any object in a pickle. It keeps the object's attributes, and does nothing."""

    attributes: dict[str, Any]

    def __new__(cls, *_: object, **__: object) -> "Inert":
        created = super().__new__(cls)
        created.attributes = {}
        return created

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.attributes = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.attributes[key] = value

    def __call__(self, *_: object) -> "Inert":
        return Inert()

    def append(self, _: object) -> None:
        """Drop an item. A pickle calls this to fill a subclass of list."""


class _InertUnpickler(pickle.Unpickler):
    """Unpickles with `Inert` in place of every class and function, so that nothing is imported or run."""

    def find_class(self, module: str, name: str) -> type:
        return Inert

    def persistent_load(self, _: object) -> None:
        """Leave a tensor's storage unread."""


def fields_of(value: object) -> dict[Any, Any]:
    """Return the items of a dict, or the attributes of an object. Anything else has none."""
    if isinstance(value, Inert):
        return value.attributes
    return value if isinstance(value, dict) else {}


def _unpickled(file: IO[bytes]) -> object:
    """Load a plain pickle, or the one inside the zip archive that `torch.save` writes."""
    if not zipfile.is_zipfile(file):
        file.seek(0)
        return _InertUnpickler(file).load()
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as pickled:
            return _InertUnpickler(pickled).load()


def read_pickle(path: Path, offset: int = 0, length: int | None = None) -> object:
    """Return the object in a file, or in `length` bytes of it from `offset`. Return None if that cannot be read."""
    try:
        with path.open("rb") as file:
            if length is None:
                return _unpickled(file)
            file.seek(offset)
            return _unpickled(io.BytesIO(file.read(length)))
    except Exception:  # a damaged pickle may raise anything
        return None


def distributed_entries(folder: Path) -> dict[str, dict[str, Any]]:
    """Return where `torch.distributed.checkpoint` has stored each entry, by name: relative_path, offset and length."""
    metadata = fields_of(read_pickle(folder / ".metadata"))
    places = fields_of(metadata.get("storage_data"))
    return {str(fields_of(index).get("fqn")): fields_of(place) for index, place in places.items()}

"""The kinds of value that settings take, and what every section has in common."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

_TOKEN_COUNT = re.compile(r"(\d[\d_]{0,24}(?:\.\d{1,18})?(?:e\+?\d\d?)?) ?([kmbgt]?)")
_SUFFIX_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _with_suffix(value: Any) -> Any:
    """Convert a count of tokens such as `1.5T` to an integer."""
    if not isinstance(value, str):
        return value
    match = _TOKEN_COUNT.fullmatch(value.lower())
    if not match:
        raise ValueError("should be a number of tokens, such as 500M, 300B or 1.5T")
    number, suffix = match.groups()
    return int(Decimal(number) * _SUFFIX_FACTORS[suffix])


Number = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Count = Annotated[Integer, Field(ge=1)]
Natural = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Folder = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]
Listed = BeforeValidator(_as_list)  # a lone value stands for a list of one

# The limits are far past any real job, and keep what is worked out from them quick and finite.
MAX_LAYERS = 4096
Layers = Annotated[Count, Field(le=MAX_LAYERS)]
Width = Annotated[Count, Field(le=2**24)]  # also of a vocabulary, a sequence and a batch
MAX_DEVICES = 2**20
Devices = Annotated[Count, Field(le=MAX_DEVICES)]
Experts = Annotated[Natural, Field(le=2**14)]
Steps = Annotated[Count, Field(le=10**12)]
Tokens = Annotated[Count, Field(le=10**18), BeforeValidator(_with_suffix)]
Rate = Annotated[Number, Field(ge=1e-6, le=1e9)]  # in the key's own unit, and also a size in GiB

Precision = Literal["fp32", "bf16", "fp16"]
Fp8Recipe = Literal["tensorwise", "rowwise", "blockwise", "mxfp8"]
ZeroStage = Annotated[Integer, Field(ge=0, le=3)]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zero_bubble"]
Recompute = Literal["none", "selective", "pointwise", "mlp", "matmuls", "full"]
Offload = Literal["none", "optimizer"]
StageSplit = Annotated[tuple[Natural, ...], Field(max_length=MAX_LAYERS + 2), Listed]
RecomputeMethod = Literal["uniform", "block"]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into dotted keys. An empty section stays as a value."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


# For a mapping whose keys are dotted paths: `{a: {b: 1}}` is accepted, and becomes `{"a.b": 1}`.
Dotted = BeforeValidator(lambda value: flatten(value) if isinstance(value, Mapping) else value)


class SettingError(ValueError):
    """The failure of a check across the keys of one section, which blames one of those keys."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def escape_references(text: str) -> str:
    """Escape each literal `${` in a text, so that it is not read as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the choice that most resembles a word, for "Did you mean"."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


class Section(BaseModel):
    """The base of every section: it is frozen, refuses unknown keys, and takes its docs from docstrings."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)

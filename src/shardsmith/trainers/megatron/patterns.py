"""Megatron's ways of choosing layers: every nth, or a list of 0 and 1 such as `([0]*3+[1]*58)`."""

import ast
import re
from collections.abc import Callable
from itertools import groupby

from shardsmith.config.values import MAX_LAYERS
from shardsmith.trainers.common.keys import Keys, count
from shardsmith.trainers.common.reading import Reading


def num_layers(reading: Reading) -> int:
    """Return the model's layers, within a limit that makes it safe to build a list of them."""
    return int(min(reading.final("model.layers") or 1, MAX_LAYERS))


def read_pattern(keys: Keys, name: str, layers: int, is_marked: Callable[[int, int], bool]) -> list[bool]:
    """Return for each layer whether a flag marks it with 1.

    Each flag counts "every nth" in its own way, so `is_marked` decides that from a layer's index and n.

    For example, `--no-rope-freq 4` marks the layers 3, 7 and so on, while `--moe-layer-freq 4` marks 0, 4 and so on.
    """
    stated = re.sub(r"[\s\"']", "", str(keys.values[name]))
    if stated.isdecimal():
        period = keys.get(count, name)
        return [is_marked(index, period) for index in range(layers)]
    try:
        pattern = _evaluate(ast.parse(stated, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise keys.blame(name, "should be a number, or a list of 0 and 1 such as ([0]*3+[1]*58).") from None
    if len(pattern) < layers:
        raise keys.blame(name, f"has {len(pattern)} items, for {layers} layers.")
    return [bool(mark) for mark in pattern[:layers]]


def _evaluate(node: ast.expr) -> list[int]:
    """Work out sums and multiples of literal lists without running any code, up to `MAX_LAYERS` items."""
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add | ast.Mult):
        return list(ast.literal_eval(node))
    if isinstance(node.op, ast.Add):
        return (_evaluate(node.left) + _evaluate(node.right))[:MAX_LAYERS]
    items = node.left
    times = node.right
    if isinstance(items, ast.Constant):
        items, times = times, items
    return (_evaluate(items) * min(ast.literal_eval(times), MAX_LAYERS))[:MAX_LAYERS]


def as_pattern(chosen: tuple[int, ...], layers: int, mark: int) -> str:
    """Spell a list such as `[0]*3+[1]*58`, with `mark` for the chosen layers and the other digit for the rest."""
    digits = (mark if index in chosen else 1 - mark for index in range(layers))
    return "+".join(f"[{digit}]*{len(list(run))}" for digit, run in groupby(digits))


def as_period(chosen: tuple[int, ...], layers: int) -> int | None:
    """Return n if the chosen layers are the last of every n, and otherwise None. Of 8 layers, (3, 7) gives 4."""
    period = chosen[0] + 1
    if layers % period == 0 and chosen == tuple(range(period - 1, layers, period)):
        return period
    return None

"""Megatron's ways of choosing layers: every nth, or a list of 0 and 1 such as `([0]*3+[1]*58)`."""

import ast
import re
from collections.abc import Callable
from itertools import groupby

from shardsmith.config.values import MAX_LAYERS
from shardsmith.trainers.common.keys import Keys, count
from shardsmith.trainers.common.reading import Reading


def num_layers(reading: Reading) -> int:
    return int(min(reading.final("model.layers") or 1, MAX_LAYERS))


def read_pattern(keys: Keys, name: str, layers: int, is_one: Callable[[int, int], bool]) -> list[bool]:
    """`is_one` takes a layer's index and the n of every nth, which each flag counts in its own way."""
    stated = re.sub(r"[\s\"']", "", str(keys.values[name]))
    if stated.isdecimal():
        every = keys.get(count, name)
        return [is_one(index, every) for index in range(layers)]
    try:
        pattern = _evaluated(ast.parse(stated, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise keys.blame(name, "should be a number, or a list of 0 and 1 such as ([0]*3+[1]*58).") from None
    if len(pattern) < layers:
        raise keys.blame(name, f"has {len(pattern)} items, for {layers} layers.")
    return [bool(one) for one in pattern[:layers]]


def _evaluated(node: ast.expr) -> list[int]:
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add | ast.Mult):
        return list(ast.literal_eval(node))
    if isinstance(node.op, ast.Add):
        return (_evaluated(node.left) + _evaluated(node.right))[:MAX_LAYERS]
    items, times = (node.right, node.left) if isinstance(node.left, ast.Constant) else (node.left, node.right)
    return (_evaluated(items) * min(ast.literal_eval(times), MAX_LAYERS))[:MAX_LAYERS]


def as_pattern(chosen: tuple[int, ...], layers: int, mark: int) -> str:
    """With `mark` for the chosen layers."""
    marks = (mark if index in chosen else 1 - mark for index in range(layers))
    return "+".join(f"[{one}]*{len(list(run))}" for one, run in groupby(marks))


def as_period(chosen: tuple[int, ...], layers: int) -> int | None:
    """The n, if they are the last of every n layers."""
    every = chosen[0] + 1
    return every if layers % every == 0 and chosen == tuple(range(every - 1, layers, every)) else None

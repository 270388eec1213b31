"""Bash's arithmetic, as in `$((...))`, on signed integers of 64 bits.

The opening of `shell.py` defines the reader's terms, such as unknown, marker, outcome, undecided and budget.
"""

import operator
import re
from collections.abc import Callable

from shardsmith.trainers.common.shell_values import EXCERPT_LENGTH, NOT_SET, UNKNOWN, ShellState, items_of

_BITS = 64
_MAX_TOKENS = 200  # which bounds the parser's recursion
_TOKEN = re.compile(r"\d+#\w+|\w+|\*\*|<<|>>|[<>=!]=|&&|\|\||\S")
_NAME = re.compile(r"\b[A-Za-z_]\w*")
# An expression that is one assignment: `n = 1`, `n += 1`, `n++` or `++n`.
_ASSIGNMENT = re.compile(
    r"(?P<name>[A-Za-z_]\w*)\s*(?:(?P<sign>[-+*/%]?)=(?!=)(?P<amount>.*)|(?P<postfix>\+\+|--))"
    r"|(?P<prefix>\+\+|--)(?P<prefixed_name>[A-Za-z_]\w*)",
    re.DOTALL,
)
_ASSIGNING_OPERATOR = re.compile(r"(?<![=!<>])=(?!=)|\+\+|--")


def _quotient(left: int, right: int) -> int:
    """Divide and round towards zero, as C does."""
    magnitude = abs(left) // abs(right)
    return magnitude if (left < 0) == (right < 0) else -magnitude


def _remainder(left: int, right: int) -> int:
    return left - right * _quotient(left, right)


def _power(left: int, right: int) -> int:
    if right < 0:
        raise ValueError(right)
    return int(pow(left, right, 2**_BITS))


def _wrapped(value: int) -> int:
    """Wrap a result around into the range of a signed integer."""
    half_range = 2 ** (_BITS - 1)
    return (value + half_range) % 2**_BITS - half_range


# The binary operators, from the loosest binding to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << (right % _BITS), ">>": lambda left, right: left >> (right % _BITS)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": _remainder},
    {"**": _power},
]
_BINARY = {sign: function for level in _LEVELS for sign, function in level.items()}
_PRECEDENCE = {sign: precedence for precedence, level in enumerate(_LEVELS, 1) for sign in level}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


def _literal(token: str) -> int:
    """Read a number in any of bash's forms: `2#101`, `0x1f`, `017` or `15`."""
    base, _, digits = token.rpartition("#")
    if base:
        return int(digits, int(base))
    if token.startswith(("0x", "0X")):
        return int(digits, 16)
    if token.startswith("0"):
        return int(digits, 8)
    return int(digits)


def _operand(tokens: list[str]) -> int:
    """Pop one operand and return its value. `tokens` is a stack, with the next token last."""
    token = tokens.pop()
    if token in _UNARY:
        return int(_UNARY[token](_operand(tokens)))
    if token == "(":
        value = _expression(tokens)
        if tokens.pop() != ")":
            raise ValueError(token)
        return value
    return _literal(token)


def _expression(tokens: list[str], min_precedence: int = 0) -> int:
    """Pop an expression, as far as its operators have at least this precedence, and return its value."""
    value = _operand(tokens)
    while tokens and tokens[-1] in _BINARY and _PRECEDENCE[tokens[-1]] >= min_precedence:
        sign = tokens.pop()
        groups_rightwards = sign == "**"
        right = _expression(tokens, _PRECEDENCE[sign] if groups_rightwards else _PRECEDENCE[sign] + 1)
        value = _wrapped(_BINARY[sign](value, right))
    if tokens[-1:] == ["?"] and min_precedence == 0:
        tokens.pop()
        if_true = _expression(tokens)
        tokens.pop()  # the colon
        if_false = _expression(tokens)
        return if_true if value else if_false
    return value


def _evaluate_constant(text: str) -> str | None:
    """Evaluate an expression that has no variables. Return None if it is too long or not valid."""
    tokens = _TOKEN.findall(text)[::-1] or ["0"]
    if len(tokens) > _MAX_TOKENS:
        return None
    try:
        value = str(_expression(tokens))
    except (ValueError, IndexError, ZeroDivisionError):
        return None
    return None if tokens else value


def _with_variables_filled_in(text: str, state: ShellState) -> str:
    """Replace each name in an expression with its value, or with an unknown's marker if it is not set."""

    def value_of(match: re.Match[str]) -> str:
        name = match[0]
        value = state.get(name)
        if value is None:
            return state.unknown(f"${{{name}}}", f"${name} {NOT_SET}")
        first_item = "".join(items_of(value)[:1]).strip() or "0"
        if first_item.isdecimal() or UNKNOWN.fullmatch(first_item):
            return first_item
        return f"({first_item})"

    return _NAME.sub(value_of, text)


def _assign(assignment: re.Match[str], state: ShellState) -> str:
    """Carry out a match of `_ASSIGNMENT`, and return the value that it has as an expression."""
    name = assignment["name"] or assignment["prefixed_name"]
    if increment := assignment["postfix"] or assignment["prefix"]:
        expression = f"{name} {increment[0]} (1)"
    elif assignment["sign"]:
        expression = f"{name} {assignment['sign']} ({assignment['amount']})"
    else:
        expression = assignment["amount"]
    with state.nested():
        old_value = evaluate(name, state)
        new_value = evaluate(expression, state)
        state.set(name, new_value)
    return old_value if assignment["postfix"] else new_value


def evaluate(text: str, state: ShellState) -> str:
    """Evaluate the inside of `$((...))`, whose `$` have been expanded. Return a number, or an unknown's marker."""
    if assignment := _ASSIGNMENT.fullmatch(text.strip()):
        return _assign(assignment, state)
    filled_in = _with_variables_filled_in(text, state)
    value = _evaluate_constant(filled_in)
    if value is not None:
        return value
    cause = state.first_cause(filled_in, default=f"$(({text[:EXCERPT_LENGTH]})) is no sum of whole numbers")
    if _ASSIGNING_OPERATOR.search(text):  # so any of its variables may have changed
        for name in _NAME.findall(text):
            state.forget(name, cause)
    return state.unknown(f"$(({filled_in}))", cause)

"""The conditions of `[ ]` and `[[ ]]`, in a logic of three values: true, false, and only a shell could tell.

The opening of `shell.py` defines the reader's terms, such as unknown, marker, outcome, undecided and budget.
"""

import fnmatch
import operator
import re

from shardsmith.trainers.common.shell_sums import evaluate
from shardsmith.trainers.common.shell_values import UNKNOWN, ShellState
from shardsmith.trainers.common.shell_words import Expander

Outcome = bool | None  # whether a command or test succeeds. None where only a shell could tell

_NUMBER_TESTS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_EQUALITY_TESTS = ("=", "==", "!=")
_BINARY_TESTS = {*_EQUALITY_TESTS, *_NUMBER_TESTS, "=~", "<", ">", "-nt", "-ot", "-ef"}
# Other regular expressions, and longer texts, may take too long to match.
_SIMPLE_REGEX = re.compile(r"\^?(\[[\w-]+\][+*]?|[\w-]{1,40}|\([\w|-]{1,80}\))\$?")
_TOO_LONG_TO_MATCH = 1000  # characters


def negated(outcome: Outcome) -> Outcome:
    return None if outcome is None else not outcome


def any_of(outcomes: list[Outcome]) -> Outcome:
    if True in outcomes:
        return True
    return None if None in outcomes else False


def _all_of(outcomes: list[Outcome]) -> Outcome:
    if False in outcomes:
        return False
    return None if None in outcomes else True


def _matches_regex(text: str, regex: str, typed_regex: str) -> Outcome:
    """Decide `text =~ regex`, if the expression is simple, unquoted, and has no other class than `[0-9]`."""
    if not _SIMPLE_REGEX.fullmatch(regex) or len(text) >= _TOO_LONG_TO_MATCH:
        return None
    if re.search("['\"]", typed_regex) or "[" in regex.replace("[0-9]", ""):
        return None
    return bool(re.search(regex, text))


class Condition:
    """Parses and decides one test. The tokens of `[[ ]]` are as typed; those of `[ ]` are expanded and split."""

    def __init__(self, tokens: list[str], state: ShellState, expander: Expander, *, is_double_bracket: bool) -> None:
        self._tokens = tokens[::-1]  # a stack, with the next token last
        self._state = state
        self._expander = expander
        self._is_double_bracket = is_double_bracket
        self._and = "&&" if is_double_bracket else "-a"
        self._or = "||" if is_double_bracket else "-o"

    def outcome(self) -> Outcome:
        """Decide the test. A `[ ]` that is badly formed fails, as in bash."""
        has_unknowns = UNKNOWN.search("".join(self._tokens))
        try:
            outcome = self._disjunction()
            if not self._tokens:
                return outcome
        except (IndexError, ValueError):
            pass
        return None if has_unknowns or self._is_double_bracket else False

    def _accept(self, token: str) -> bool:
        """Pop the next token if it is this one, and return whether it was."""
        if self._tokens[-1:] != [token]:
            return False
        self._tokens.pop()
        return True

    def _disjunction(self) -> Outcome:
        outcomes = [self._conjunction()]
        while self._accept(self._or):
            outcomes.append(self._conjunction())
        return any_of(outcomes)

    def _conjunction(self) -> Outcome:
        outcomes = [self._primary()]
        while self._accept(self._and):
            outcomes.append(self._primary())
        return _all_of(outcomes)

    def _value(self, token: str) -> str:
        return self._expander.text(token) if self._is_double_bracket else token

    def _primary(self) -> Outcome:
        """Pop and decide a comparison, a negation, a group in parentheses, or a test of one value."""
        tokens = self._tokens
        first = tokens.pop()
        if len(tokens) > 1 and tokens[-1] in _BINARY_TESTS:
            left = self._value(first)
            sign = tokens.pop()
            return self._compare(left, sign, tokens.pop())
        if first == "!" and tokens:
            with self._state.nested():
                return negated(self._primary())
        if first == "(" and tokens:
            with self._state.nested():
                outcome = self._disjunction()
            return outcome if self._accept(")") else None
        if re.fullmatch("-[a-zA-Z]", first) and tokens:
            return self._test_value(first, self._value(tokens.pop()))
        return self._test_value("-n", self._value(first))

    def _test_value(self, sign: str, value: str) -> Outcome:
        """Decide `-v`, `-n` or `-z`. The other tests of one value look at files, which only a shell could do."""
        if sign == "-v":
            return self._state.get(value) is not None
        if sign not in ("-n", "-z"):
            return None
        is_wholly_unknown = value and not UNKNOWN.sub("", value)
        if is_wholly_unknown and not self._expander.take_as_unset(value):
            return None
        is_empty = is_wholly_unknown or not value
        return bool(is_empty) == (sign == "-z")

    def _compare(self, left: str, sign: str, right_token: str) -> Outcome:
        is_pattern = self._is_double_bracket and sign in _EQUALITY_TESTS
        right = self._expander.pattern(right_token) if is_pattern else self._value(right_token)
        if sign in _NUMBER_TESTS and self._is_double_bracket:
            left = evaluate(left, self._state)
            right = evaluate(right, self._state)
        is_extended_glob = is_pattern and "(" in right_token
        if UNKNOWN.search(left + right) or is_extended_glob:
            return None
        if sign in _NUMBER_TESTS:
            return bool(_NUMBER_TESTS[sign](int(left), int(right)))
        if sign == "=~":
            return _matches_regex(left, right, right_token)
        if sign not in _EQUALITY_TESTS:
            return None
        is_equal = fnmatch.fnmatchcase(left, right) if is_pattern else left == right
        return not is_equal if sign == "!=" else is_equal

"""Which of a script's statements would run: its blocks, tests, branches and loops.

Where only a shell could tell which branch is taken, both are followed, and what differs between them is unknown.

The opening of `shell.py` defines the reader's terms, such as unknown, marker, outcome, undecided and budget.
"""

import fnmatch
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from shardsmith.trainers.common.shell_conditions import Condition, Outcome, any_of, negated
from shardsmith.trainers.common.shell_syntax import ParsedScript, words_of_test
from shardsmith.trainers.common.shell_values import EXCERPT_LENGTH, UNKNOWN, ShellState
from shardsmith.trainers.common.shell_words import Expander

if TYPE_CHECKING:
    from tree_sitter import Node

Action = Callable[[], Outcome]  # runs a part of the script

_MAX_ITERATIONS = 200  # of a `while` loop, which may be one that retries for ever
# These are in characters, so that the limit on text also limits the time.
_STATEMENT_COST = 16
_PARSING_COST = 10 * _STATEMENT_COST
_LATER_CLAUSES = ("elif_clause", "else_clause")


class Jump(Exception):
    """Raised by `exit`, `return`, `break` or `continue`, and caught by whatever that leaves."""

    def __init__(self, keyword: str, outcome: Outcome = None) -> None:
        self.keyword = keyword
        self.outcome = outcome


class _Clause(NamedTuple):
    """One arm of an `if` or a `case`."""

    condition: Action
    body: Action
    condition_text: str  # for messages


def _succeed() -> Outcome:
    return True


def _index_of(parts: Sequence["Node"], node_type: str) -> int:
    """Return the index of the first part of this type, or 0 if there is none."""
    return next((index for index, part in enumerate(parts) if part.type == node_type), 0)


class Flow:
    """Walks a script's compound statements. A subclass adds the handlers of commands and assignments."""

    def __init__(self, origin: str, output_of: Callable[[str], str | None]) -> None:
        self.state = ShellState(origin)
        self._expander = Expander(self.state, output_of)
        self._source = ParsedScript("", origin)  # the text that the current statement is in
        self._place = "line 1"  # where the current statement is, for messages
        self._last_outcome: Outcome = True
        self._undecided_depth = 0  # how many branches that may not be taken the current statement is inside
        self._handlers: dict[str, Callable[[Node], Outcome]] = {  # by the grammar's type of node
            "program": self._block,
            "do_group": self._block,
            "variable_assignments": self._block,
            "compound_statement": self._group,
            "subshell": self._group,
            "negated_command": lambda node: negated(self._block(node)),
            "test_command": self._test,
            "if_statement": self._if,
            "case_statement": self._case,
            "for_statement": self._for,
            "while_statement": self._while,
            "c_style_for_statement": self._while,
        }

    # Statements

    def run_text(self, text: str, place: str | None = None) -> Outcome:
        """Parse and follow a script, or a text that the script's line `place` hands to a shell."""
        self.state.spend(len(text) + _PARSING_COST)
        source = ParsedScript(text, self.state.origin, place)
        return self._run_in(source, source.root)

    def _run_in(self, source: ParsedScript, node: "Node") -> Outcome:
        outer_source = self._source
        self._source = source
        try:
            return self._run(node)
        finally:
            self._source = outer_source

    def _run(self, node: "Node") -> Outcome:
        if node.type not in self._handlers:
            raise self._source.refusal(node)
        self.state.spend(_STATEMENT_COST)
        self._place = self._source.place(node)
        self._last_outcome = self._handlers[node.type](node)
        return self._last_outcome

    def _run_all(self, nodes: Sequence["Node"]) -> Outcome:
        """Run the statements among these nodes, and pass over keywords and punctuation."""
        outcome: Outcome = True
        with self.state.nested():
            for node, following in itertools.zip_longest(nodes, nodes[1:]):
                if following and following.type == "&":
                    self._in_subshell(functools.partial(self._run, node))
                elif node.is_named:
                    outcome = self._run(node)
        return outcome

    def _block(self, node: "Node") -> Outcome:
        return self._run_all(self._source.parts(node))

    def _text(self, node: "Node") -> str:
        self.state.spend(node.end_byte - node.start_byte)
        return self._source.text(node)

    def _in_subshell(self, action: Action) -> Outcome:
        """Run an action so that neither its variables nor its `exit` reach the shell around it."""
        with self.state.isolated(), suppress(Jump):
            return action()
        return None

    def _arithmetic(self, text: str) -> Outcome:
        """Run `((text))`, which succeeds unless its value is 0."""
        value = self._expander.arithmetic(text)
        return None if UNKNOWN.search(value) else value != "0"

    def _group(self, node: "Node") -> Outcome:
        """Run `{ ...; }`, `( ... )` or `(( ... ))`. After a `!`, the grammar takes `((` for two subshells."""
        if self._source.between(node.start_byte, node.start_byte + 2) == "((":
            return self._arithmetic(self._text(node)[2:-2])
        if node.type == "subshell":
            return self._in_subshell(lambda: self._block(node))
        return self._block(node)

    def _test(self, node: "Node") -> Outcome:
        text = self._text(node)
        if text.startswith("(("):
            return self._arithmetic(text[2:-2])
        is_double_bracket = text.startswith("[[")
        tokens = words_of_test(text[2:-2]) if is_double_bracket else self._expander.fields(words_of_test(text[1:-1]))
        return Condition(tokens, self.state, self._expander, is_double_bracket=is_double_bracket).outcome()

    # Branches

    def _and_or(self, left_outcome: Outcome, operator: str, right: Action, left_text: str) -> Outcome:
        """Run the right side of `&&` or `||`, if the left side's outcome calls for it."""
        is_and = operator == "&&"
        self._last_outcome = is_and  # which the left side's must be if the right side runs
        runs_right = left_outcome if is_and else negated(left_outcome)

        def skip_right() -> Outcome:
            return not is_and

        if runs_right is None:
            return self._run_undecided([right, skip_right], left_text)
        return right() if runs_right else skip_right()

    def _run_undecided(self, branches: list[Action], condition_text: str) -> Outcome:
        """Follow each of several branches, of which only a shell could tell which runs, and merge what they set.

        Each branch starts from the same variables. One that ends in `exit` is left out of the merge, since no later
        line would see what it set. The outcome is None unless all the branches that reach their end agree.
        """
        state = self.state
        on_one_line = " ".join(state.spell_out(condition_text[:EXCERPT_LENGTH]).split())
        cause = f"it depends on `{on_one_line}` on {self._place}"
        changes_by_branch = []
        outcomes = set()  # of the branches that reach their end
        jumps = set()  # the keywords with which others leave, apart from `exit`
        skip_cause = ""
        for branch in branches:
            self._undecided_depth += 1
            try:
                with state.isolated() as changes:
                    outcomes.add(branch())
                    skip_cause = state.skip_cause or skip_cause
            except Jump as jump:
                if jump.keyword == "exit":  # after which nothing matters
                    continue
                jumps.add(jump.keyword)
                skip_cause = cause
            finally:
                self._undecided_depth -= 1
            changes_by_branch.append(changes)
        state.merge(changes_by_branch, cause)
        if not outcomes and len(jumps) <= 1:  # every branch leaves, and in the same way
            raise Jump(jumps.pop() if jumps else "exit")
        state.skip_cause = skip_cause
        return outcomes.pop() if len(outcomes) == 1 else None

    def _run_first_that_holds(self, clauses: Iterator[_Clause]) -> Outcome:
        """Run the first clause whose condition holds, and as undecided branches any before it that might hold."""
        otherwise = _Clause(condition=_succeed, body=_succeed, condition_text="")
        possible_bodies: list[Action] = []
        condition_text = ""
        place = self._place
        for clause in itertools.chain(clauses, [otherwise]):
            outcome = clause.condition()
            if outcome is False:
                continue
            if not possible_bodies:
                condition_text = clause.condition_text
                place = self._place
            possible_bodies.append(clause.body)
            if outcome:
                break
        self._place = place
        if len(possible_bodies) == 1:
            return possible_bodies[0]()
        return self._run_undecided(possible_bodies, condition_text)

    def _if(self, node: "Node") -> Outcome:
        later_clauses = [part for part in node.children if part.type in _LATER_CLAUSES]
        return self._run_first_that_holds(map(self._if_clause, [node, *later_clauses]))

    def _if_clause(self, node: "Node") -> _Clause:
        """Read an `if`, `elif` or `else`. The last has no `then`, so its condition is empty, and holds."""
        parts = [part for part in self._source.parts(node) if part.type not in _LATER_CLAUSES]
        body_start = _index_of(parts, "then")
        return _Clause(
            condition=lambda: self._run_all(parts[:body_start]),
            body=lambda: self._run_all(parts[body_start:]),
            condition_text=" ".join(map(self._text, parts[1:body_start])).rstrip("; "),
        )

    def _case(self, node: "Node") -> Outcome:
        parts = self._source.parts(node)
        subject_nodes = itertools.takewhile(lambda part: part.type != "in", parts[1:])
        typed_subject = "".join(self._source.words(subject_nodes))
        subject = self._expander.text(typed_subject)
        items = [part for part in parts if part.type == "case_item"]
        return self._run_first_that_holds(self._case_clause(item, subject, typed_subject) for item in items)

    def _case_clause(self, item: "Node", subject: str, typed_subject: str) -> _Clause:
        """Read one arm of a `case`, whose subject is given both expanded and as it was typed."""
        parts = self._source.parts(item)
        if parts[-1].type in (";&", ";;&"):  # falling through is not supported
            raise self._source.refusal(parts[-1])
        body_start = _index_of(parts, ")")
        patterns = []
        for word in self._source.words(part for part in parts[:body_start] if part.is_named):
            has_quote_or_group = re.search("['\"(]", word)
            patterns += [word] if has_quote_or_group else word.split("|")
        return _Clause(
            condition=lambda: any_of([self._matches(subject, pattern) for pattern in patterns]),
            body=lambda: self._run_all(parts[body_start:]),
            condition_text=f"case {typed_subject}",
        )

    def _matches(self, subject: str, typed_pattern: str) -> Outcome:
        """Decide whether the subject of a `case` matches one pattern. A lone `*` matches even an unknown."""
        pattern = self._expander.pattern(typed_pattern)
        is_extended_glob = "(" in typed_pattern
        if pattern != "*" and (UNKNOWN.search(subject + pattern) or is_extended_glob):
            return None
        return fnmatch.fnmatchcase(subject, pattern)

    # Loops

    def _loop(self, advance: Action, body: "Node", header: str) -> Outcome:
        """Run a loop. `advance` prepares the next iteration, and returns whether there is one."""
        outcome: Outcome = True

        def iterate() -> Outcome:
            nonlocal outcome
            try:
                outcome = True  # as it stays if the body leaves by a jump
                outcome = self._run(body)
            except Jump as jump:
                if jump.keyword != "continue":
                    raise
            return True

        def iterate_once_or_twice() -> Outcome:
            """Stand in for any number of iterations. A second shows what changes from one to the next."""
            iterate()
            advance()
            return self._run_undecided([iterate, _succeed], header)

        outer_skip_cause = self.state.skip_cause
        try:
            while has_next := advance():
                iterate()
            if has_next is None:
                self._run_undecided([iterate_once_or_twice, _succeed], header)
                outcome = None
        except Jump as jump:
            if jump.keyword != "break":
                raise
        if self.state.skip_cause != outer_skip_cause:
            outcome = None
        if "return" not in self._text(body):  # a `break` or `continue` skips nothing after the loop
            self.state.skip_cause = outer_skip_cause
        return outcome

    def _for(self, node: "Node") -> Outcome:
        """Run `for name in values`. If the values are not known, the variable is unknown and so is the count."""
        state = self.state
        parts = self._source.parts(node)
        name = self._text(parts[1])
        typed_values = self._source.words(node.children_by_field_name("value"))
        values = self._expander.fields(typed_values if parts[2].type == "in" else ['"$@"'])
        header = f"for {name} in {' '.join(typed_values)}"
        has_wildcard = any("*" in word.replace("[*]", "") for word in typed_values)
        is_known = not UNKNOWN.search("".join(values)) and not has_wildcard
        remaining = iter(values)

        def advance() -> Outcome:
            if not is_known:
                state.forget(name, f"it depends on `{header[:EXCERPT_LENGTH]}`", state.has_flags(" ".join(values)))
                return None
            value = next(remaining, None)
            if value is None:
                return False
            state.set(name, value)
            return True

        return self._loop(advance, parts[-1], header)

    def _while(self, node: "Node") -> Outcome:
        """Run `while`, `until`, or `for ((start; condition; step))`."""
        parts = self._source.parts(node)
        keyword = parts[0].type
        header = self._source.between(node.start_byte, parts[-1].start_byte).rstrip("; \n")
        expressions = header.partition("((")[2].removesuffix("))").split(";")
        start, condition, step = [*expressions, "", ""][:3]
        iterations = itertools.count()

        def advance() -> Outcome:
            iteration = next(iterations)
            if keyword == "for":
                self._arithmetic(start if iteration == 0 else step)
                has_next = self._arithmetic(condition.strip() or "1")
            elif keyword == "until":
                has_next = negated(self._run_all(parts[1:-1]))
            else:
                has_next = self._run_all(parts[1:-1])
            if has_next and (iteration >= _MAX_ITERATIONS or self.state.skip_cause):
                return None
            return has_next

        return self._loop(advance, parts[-1], header)

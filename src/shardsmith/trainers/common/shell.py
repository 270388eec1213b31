"""Finds the commands that a bash script would start, without running any of it.

This file follows the script's commands, redirections and functions. The rest of the reader is in:

- `shell_syntax`: parsing
- `shell_values`: variables, and the unknowns that only a shell could work out
- `shell_words`, `shell_sums` and `shell_conditions`: expansions, arithmetic and tests
- `shell_builtins`: assignments, and commands whose effect follows from their words
- `shell_flow`: branches and loops

The terms of all these files:

- An *unknown* is a part of a value that only a shell could work out, such as `$(hostname)`. One character, its
  *marker*, stands for it in the value. Its *cause* is the phrase that tells the user why it is unknown.
- An `Outcome` is a statement's exit status: True for success, False for failure, None if only a shell could tell.
- A branch is *undecided* if its condition's outcome is None. Every such branch is followed, and the variables are then
  merged. `_undecided_depth` counts the undecided branches *around* the current statement.
- `state.skip_cause` is set *after* an undecided branch that may have jumped. In `[ -f x ] && return; A=1`, the
  assignment is inside no branch, but may never run.
- A command is *wanted* if the caller's `is_wanted` accepts its words. Only those are reported.
- The *budget* is a count of characters, for the text that is read, made or copied. `state.spend` draws on it and
  refuses the script when it is used up, so that reading ends soon even if the script would not.
- `_source` is the parsed text that is being followed, and `_place` is where in the script, such as "line 12", for
  messages. `_Shell` inherits both from `shell_flow.Flow`.
"""

import functools
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from shardsmith.config.secrets import MARK, as_word, redact, secret_variables
from shardsmith.errors import InputError
from shardsmith.trainers.common import shell_builtins as builtins
from shardsmith.trainers.common.launch_line import environment_inside, inner_shell
from shardsmith.trainers.common.launch_sizes import sbatch_lines, sbatch_variables, slurm_variables
from shardsmith.trainers.common.shell_builtins import ASSIGNMENT, NAME
from shardsmith.trainers.common.shell_conditions import Condition, Outcome
from shardsmith.trainers.common.shell_flow import Action, Flow, Jump
from shardsmith.trainers.common.shell_syntax import ParsedScript
from shardsmith.trainers.common.shell_values import EXCERPT_LENGTH, REMEDY, UNKNOWN, ShellState, Variable, items_of

if TYPE_CHECKING:
    from tree_sitter import Node

_TEXT_AFTER_BACKSLASH = re.compile(r"(?m)(?<!\\)\\(?:[ \t]++(?:#.*)?|#.*)$")  # spaces or a comment
_SETS_UP_TOOLS = re.compile(r"activate|conda|bashrc|profile|modules|setvars")  # and so sets nothing that we need
_COMMAND_SUBSTITUTION = re.compile(r"\$\((?!\()|`")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_TRANSPARENT_PREFIXES = ("time", "exec", "builtin", "$")  # the last is a pasted prompt
_IMPLIED_OPTIONS = {"export": "gx", "readonly": "gr"}  # as `declare` would take them
# Holds the indices of the folder changes in force. No script can name this variable, and since it is one, subshells
# and branches treat the working folder as they treat any other. The indices are into `_Shell._folder_changes`, and are
# strings because a shell array's items are.
_FOLDER_CHANGES = "<cd>"

IsWanted = Callable[[list[str]], bool]  # says whether a command with these words is to be reported
_Output = list[str | None]  # what each command has printed. None where only running it would tell


class FolderChange(NamedTuple):
    """A change of the working folder."""

    words: list[str]  # of a `cd`, `pushd` or `popd`. Empty where only a shell could tell whether there is one
    depth: int = 0  # how many `bash -c` it is inside
    # The shell text of the unknowns that variables held at this change. After `ROOT=$(pwd); cd src`, a launch line that
    # uses $ROOT must still run `pwd` before the `cd`, so `command_text` writes such expressions out first.
    evaluated_before: tuple[str, ...] = ()


@dataclass
class StartedCommand:
    """A command that the script would start. Its words and values may hold the markers of unknowns."""

    words: list[str]
    env: dict[str, str] = field(default_factory=dict)  # exported, or set in front of it
    folder_changes: list[FolderChange] = field(default_factory=list)  # on the way to it
    variables: dict[str, str] = field(default_factory=dict)  # also those that are not exported


@dataclass
class Script:
    """What reading a script has shown."""

    state: ShellState  # which knows what the markers in the other fields stand for
    commands: list[StartedCommand] = field(default_factory=list)  # only the wanted ones
    files: dict[str, str] = field(default_factory=dict)  # that it writes: their texts, by name
    warnings: list[str] = field(default_factory=list)
    sbatch_lines: list[str] = field(default_factory=list)
    slurm: dict[str, str] = field(default_factory=dict)  # the variables that follow from its #SBATCH lines


@dataclass
class _Redirections:
    """What a command's redirections amount to. The grammar also hangs on one whatever follows it on the line."""

    stdin: str | None = None  # from a here-document or a here-string
    stdout_file: str | None = None
    appends: bool = False
    later_arguments: list["Node"] = field(default_factory=list)
    later_commands: list[tuple[str, "Node | None"]] = field(default_factory=list)  # each after its `&&`, `||` or `|`


def _joined(output: _Output) -> str | None:
    """Return all that was printed, or None if any of it is unknown."""
    return None if None in output else "".join(map(str, output))


def _with_options(variable: Variable, options: str) -> Variable:
    """Give a variable the type and attributes that the letters of `declare`'s options ask for."""
    if "A" in options and not isinstance(variable.value, dict):
        variable = variable._replace(value={})
    elif "a" in options and not variable.value:
        variable = variable._replace(value=())
    if "x" in options:
        variable = variable._replace(is_exported="n" not in options)
    if "i" in options:
        variable = variable._replace(is_integer=True)
    return variable


class _Shell(Flow):
    """Follows a script's commands, and gathers in `script` those that are wanted."""

    def __init__(self, origin: str, is_wanted: IsWanted) -> None:
        super().__init__(origin, self._output_of)
        self.script = Script(self.state)
        self._is_wanted = is_wanted
        self._functions: dict[str, tuple[ParsedScript, Node]] = {}
        self._shadowed: list[dict[str, Variable]] = []  # for each running function, the variables that its locals hide
        self._wrappers: list[str] = []  # the words in front of the `bash -c` that we are in
        self._inner_shell_depth = 0
        self._output: _Output | None = None  # None where what is printed does not matter
        self._last_started: StartedCommand | None = None  # which a line that begins with a flag continues
        self._exports_all = False  # after `set -a`
        self._folder_changes: list[FolderChange] = []  # all that were met, in force or not
        self._handlers |= {
            "command": self._redirected,
            "unset_command": self._redirected,
            "redirected_statement": self._redirected,
            "list": self._redirected,
            "pipeline": self._redirected,
            "variable_assignment": self._assignment,
            "declaration_command": self._declaration,
            "function_definition": self._define_function,
        }

    def _warn(self, sentence: str) -> None:
        """Note a warning about the line that is being read. It may quote expanded words, so secrets are taken out."""
        values = {name: variable.value for name, variable in self.state.variables.items()}
        secrets = secret_variables({name: value for name, value in values.items() if isinstance(value, str)})
        self.script.warnings.append(f"{self.state.origin}, {self._place}: {redact(sentence, secrets)}")

    # Output, pipelines and lists

    @contextmanager
    def _printing_to(self, output: _Output | None) -> Iterator[None]:
        outer_output = self._output
        self._output = output
        try:
            yield
        finally:
            self._output = outer_output

    def _output_of(self, text: str) -> str | None:
        """Return the value of `$(text)`, or None where only a shell could tell."""
        output: _Output = []
        with self._printing_to(output):
            self._in_subshell(lambda: self.run_text(text, self._place))
        printed = _joined(output)
        reads_a_file = text.lstrip().startswith("<")
        return None if printed is None or reads_a_file else printed.rstrip("\n")

    def _pipeline(self, node: "Node", redirects: Sequence["Node"]) -> Outcome:
        """Run each command of a pipeline in a subshell. What passes between them is not followed."""
        for part in self._source.parts(node):
            if not part.is_named:
                continue
            is_last = part.end_byte == node.end_byte
            with self._printing_to(None):
                self._in_subshell(functools.partial(self._redirected, part, redirects if is_last else ()))
        if self._output is not None:
            self._output.append(None)
        return None

    def _list(self, node: "Node", redirects: Sequence["Node"]) -> Outcome:
        """Run `a && b || c`. The grammar nests it leftwards, and hangs the last command's redirections on the whole."""
        excerpt_end = min(node.children[0].end_byte, node.start_byte + EXCERPT_LENGTH)
        left_text = self._source.between(node.start_byte, excerpt_end)
        links: list[tuple[str, Action]] = []  # from right to left
        while node.type == "list":
            node, operator, right = self._source.parts(node)
            is_last = not links
            links.append((operator.type, functools.partial(self._redirected, right, redirects if is_last else ())))
        outcome = self._run(node)
        for operator_text, run_right in reversed(links):
            outcome = self._and_or(outcome, operator_text, run_right, left_text)
        return outcome

    def _and_or(self, left_outcome: Outcome, operator: str, right: Action, left_text: str) -> Outcome:
        """Run the right side of `&&` or `||`. In `mkdir out && cd out`, the folder is taken to change for certain."""
        folder_before = self.state.variable(_FOLDER_CHANGES)
        folder_after = folder_before

        def run_right() -> Outcome:
            nonlocal folder_after
            outcome = right()
            folder_after = self.state.variable(_FOLDER_CHANGES)
            return outcome

        outcome = super()._and_or(left_outcome, operator, run_right, left_text)
        if operator == "&&" and folder_after != folder_before:
            self.state.variables[_FOLDER_CHANGES] = folder_after
        return outcome

    # Variables and functions

    def _assignment(self, node: "Node", declare: Callable[[str], None] | None = None) -> Outcome:
        """Run `name=value`. `declare` is called with the name after the value is expanded, and before it is set."""
        assignment = ASSIGNMENT.fullmatch(self._text(node))
        if not assignment:
            raise self._source.refusal(node)
        name = assignment["name"]
        value = self._assigned_value(self._source.parts(node)[-1], assignment["value"])
        if declare:
            declare(name)
        subscript = assignment["subscript"]
        if subscript:
            subscript = self._expander.text(subscript)
        builtins.assign(self.state, name, value, appends=bool(assignment["plus"]), subscript=subscript)
        if self._exports_all:
            self.state.export(name)
        runs_unknown_command = _COMMAND_SUBSTITUTION.search(assignment["value"]) and UNKNOWN.search("".join(value))
        return None if runs_unknown_command else True

    def _assigned_value(self, node: "Node", typed: str) -> str | tuple[str, ...]:
        """Expand the right side of an assignment: to a tuple for an array, and otherwise to one string."""
        if node.type == "array":
            items = self._source.parts(node)[1:-1]  # without the parentheses
            return tuple(self._expander.fields(self._source.words(items)))
        if node.type == "string":
            typed = "".join(self._source.words([node]))
        return self._expander.text(typed)

    def _declaration(self, node: "Node") -> Outcome:
        """Run `declare`, `typeset`, `local`, `export` or `readonly`."""
        keyword, *parts = self._source.parts(node)
        assignments = [part for part in parts if part.type == "variable_assignment"]
        others = [part for part in parts if part.type != "variable_assignment"]
        words = self._expander.fields(self._source.words(others))
        options = _IMPLIED_OPTIONS.get(keyword.type, "")
        options += "".join(word[1:] for word in words if word.startswith("-"))
        declared_names = []

        def declare(name: str) -> None:
            self._declare(name, options)
            declared_names.append(name)

        for part in assignments:
            self._assignment(part, declare)
        for word in words:
            if assignment := ASSIGNMENT.fullmatch(word):  # one that was quoted, or came from an expansion
                name, subscript, plus, value = assignment.groups()
                declare(name)
                builtins.assign(self.state, name, value, appends=bool(plus), subscript=subscript)
            elif NAME.fullmatch(word) and "f" not in options:
                declare(word)
        for name in declared_names:
            self._finish_declaring(name, keyword.type, options)
        return True

    def _declare(self, name: str, options: str) -> None:
        """Give a variable its scope and attributes. Inside a function it is local, unless the options have `g`."""
        state = self.state
        if self._shadowed and "g" not in options and name not in self._shadowed[-1]:
            outer = state.variable(name)
            self._shadowed[-1][name] = outer
            state.variables[name] = Variable("", is_exported=outer.is_exported)
        state.variables[name] = _with_options(state.variable(name), options)

    def _finish_declaring(self, name: str, keyword: str, options: str) -> None:
        """Apply the options that act once a variable has its value. References and changes of case make it unknown."""
        state = self.state
        if keyword != "export" and re.search("[nlu]", options):
            if "n" in options:
                self._warn(f"what is set through the reference {name} is not followed. {REMEDY}")
            state.forget(name, f"`{keyword} -{options}` on {self._place} is not worked out here")
        if "r" in options:
            state.variables[name] = state.variable(name)._replace(is_readonly=True)

    def _define_function(self, node: "Node") -> Outcome:
        name_node = node.child_by_field_name("name")
        body = node.child_by_field_name("body")
        if name_node is None or body is None:
            raise self._source.refusal(node)
        name = self._text(name_node)
        if self._undecided_depth and name in self._functions:
            self._warn(f"only a shell could tell which {name}() is meant, so this is taken. {REMEDY}")
        self._functions[name] = (self._source, body)
        return True

    def _call_function(self, name: str, arguments: list[str]) -> Outcome:
        state = self.state
        outer_skip_cause = state.skip_cause
        # The variable "@" holds the positional arguments, which a function has its own set of.
        self._shadowed.append({"@": state.variable("@")})
        state.variables["@"] = Variable(tuple(arguments))
        try:
            with state.nested():
                outcome = self._run_in(*self._functions[name])
        except Jump as jump:
            if jump.keyword != "return":
                raise
            outcome = jump.outcome
        finally:
            state.variables.update(self._shadowed.pop())
        may_have_returned_early = state.skip_cause != outer_skip_cause
        state.skip_cause = outer_skip_cause
        return None if may_have_returned_early else outcome

    # Redirections

    def _redirected(self, node: "Node", outer_redirects: Sequence["Node"] = ()) -> Outcome:
        """Run a statement with its redirections, and with those that the grammar has hung on a node around it."""
        parts = self._source.parts(node)
        redirects = [part for part in parts if part.type in _REDIRECTS]
        redirects += outer_redirects
        if node.type == "redirected_statement":
            has_no_command = parts[0].type in _REDIRECTS
            return True if has_no_command else self._redirected(parts[0], redirects)
        if node.type == "list":
            return self._list(node, outer_redirects)
        if node.type == "pipeline":
            return self._pipeline(node, outer_redirects)

        redirections = self._read_redirections(redirects)
        file_output: _Output = []
        with self._printing_to(self._output if redirections.stdout_file is None else file_output):
            if node.type in ("command", "unset_command"):
                outcome = self._simple_command([*parts, *redirections.later_arguments], redirections.stdin)
            else:
                outcome = self._run(node)
        if redirections.stdout_file is not None:
            self._write_file(redirections.stdout_file, _joined(file_output), redirections.appends)
        return self._run_later_commands(node, outcome, redirections)

    def _run_later_commands(self, node: "Node", outcome: Outcome, redirections: _Redirections) -> Outcome:
        """Run what follows the start of a here-document on its line, and return the outcome of the whole line."""
        for operator, command in redirections.later_commands:
            if command is None:
                continue
            if operator == "|":
                self._run(command)
            else:
                outcome = self._and_or(outcome, operator, functools.partial(self._run, command), self._text(node))
        return outcome

    def _read_redirections(self, redirects: list["Node"]) -> _Redirections:
        redirections = _Redirections()
        pending = list(redirects)
        for redirect in pending:  # which grows, since a here-document holds the redirections after it
            parts = self._source.parts(redirect)
            if redirect.type == "heredoc_redirect":
                self._read_here_document(redirect, parts, redirections)
                pending += [part for part in parts if part.type in _REDIRECTS]
            elif redirect.type == "herestring_redirect":
                redirections.stdin = self._expander.text(self._text(parts[-1])) + "\n"
            else:
                self._read_file_redirect(redirect, parts, redirections)
        return redirections

    def _read_here_document(self, redirect: "Node", parts: list["Node"], redirections: _Redirections) -> None:
        redirections.stdin = self._here_document_text(parts)
        redirections.later_arguments += redirect.children_by_field_name("argument")
        redirections.later_commands = [
            (part.type, part.next_named_sibling) for part in parts if part.type in ("&&", "||")
        ]
        redirections.later_commands += [("|", part) for part in parts if part.type == "pipeline"]

    def _here_document_text(self, parts: list["Node"]) -> str:
        by_type = {part.type: part for part in parts}
        if "heredoc_body" not in by_type:
            return ""
        body = self._text(by_type["heredoc_body"])
        if "<<-" in by_type:
            body = re.sub(r"(?m)^\t+", "", body)
        has_quoted_delimiter = re.search(r"['\"\\]", self._text(by_type["heredoc_start"]))
        if has_quoted_delimiter:
            return body
        # It expands as if in double quotes, except that a backslash before a quote stays.
        return self._expander.text(body.replace('\\"', '\\\\"'), is_quoted=True)

    def _read_file_redirect(self, redirect: "Node", parts: list["Node"], redirections: _Redirections) -> None:
        """Note where stdout goes, if this redirects it. In `cmd > log --lr 1`, the words after `log` are arguments."""
        destinations = redirect.children_by_field_name("destination")
        if not destinations:
            return
        typed_file = self._source.words(destinations)[0]
        file_end = destinations[0].start_byte + len(typed_file.encode())
        redirections.later_arguments += [node for node in destinations if node.start_byte >= file_end]
        operator = next(part.type for part in parts if not part.is_named)
        is_of_stdout = operator in (">", ">>", "&>", ">|") and self._text(parts[0]) in (operator, "1")
        if is_of_stdout:
            redirections.stdout_file = self._expander.text(typed_file)
            redirections.appends = operator == ">>"

    def _write_file(self, name: str, text: str | None, appends: bool) -> None:
        """Record what the script writes to a file. A file whose content only a shell could tell is forgotten."""
        files = self.script.files
        old_text = files.pop(name, None)
        if text is None or (self._undecided_depth and old_text not in (None, text)):
            return
        if appends:
            if old_text is None:
                return
            text = old_text + text
        files[name] = text
        self.state.spend(len(text))

    # Commands

    def _simple_command(self, parts: list["Node"], stdin: str | None) -> Outcome:
        """Expand a command's words and run it. The assignments in front of it hold only while it runs."""
        state = self.state
        assignments = [part for part in parts if part.type == "variable_assignment"]
        typed = self._source.words(part for part in parts if part.type not in ("variable_assignment", *_REDIRECTS))
        if any(part.type == "subshell" for part in parts[1:]):
            if typed[0] != "time":
                raise self._source.refusal(parts[-1])
            return self._run(parts[-1])
        state.spend(sum(map(len, typed)))
        place = self._place  # which a command substitution may move
        words = self._expander.fields(typed)
        while words and words[0] in _TRANSPARENT_PREFIXES:
            words = words[1:]
        old_variables = self._assign_all(assignments)
        if not words:
            return True
        for name in old_variables:
            state.export(name)
        self._place = place
        try:
            if words[0] in self._functions:
                return self._call_function(words[0], words[1:])
            return self._builtin_or_program(words, stdin)
        finally:
            state.variables.update(old_variables)

    def _assign_all(self, assignments: list["Node"]) -> dict[str, Variable]:
        """Run assignments, and return their variables as they were before."""
        old_variables = {}
        for assignment in assignments:
            if name := NAME.match(self._text(assignment)):
                old_variables[name[0]] = self.state.variable(name[0])
        for assignment in assignments:
            self._assignment(assignment)
        return old_variables

    def _builtin_or_program(self, words: list[str], stdin: str | None) -> Outcome:
        """Carry out a builtin that the reader follows, or else treat the words as the start of a program."""
        state = self.state
        name, *arguments = words
        match name:
            case ":" | "true" | "false":
                return name != "false"
            case "test" | "[":
                tokens = arguments[:-1] if name == "[" else arguments
                return Condition(tokens, state, self._expander, is_double_bracket=False).outcome()
            case "eval":
                return self._eval(arguments)
            case "cd" | "pushd" | "popd":
                self._change_folder(words)
                return self._program([name], stdin)
            case "let":
                return self._let(arguments)
            case "unset":
                builtins.unset(state, arguments)
            case "set":
                self._set(arguments)
            case "shift":
                self._shift(arguments)
            case "getopts" if not state.get("@"):
                return False
            case "read" | "mapfile" | "readarray" | "getopts":
                return builtins.read(state, words, stdin, self._place)
            case "printf" if arguments[:1] == ["-v"]:
                return builtins.read(state, words, stdin, self._place)
            case "source" | "." if arguments:
                self._warn_of_sourcing(arguments[0])
                return None
            case "exit" | "return" | "break" | "continue":
                self._jump(name, arguments)
            case _:
                return self._program(words, stdin)
        return True

    def _eval(self, arguments: list[str]) -> Outcome:
        """Follow the text of an `eval`. Warn if it begins with an unknown, unless that only sets up tools."""
        leading_unknowns = self.state.unknowns_in("".join(arguments)[:1])
        if leading_unknowns and not _SETS_UP_TOOLS.search(leading_unknowns[0].text):
            self._warn(f"whatever this eval sets is missed, since {leading_unknowns[0].cause}. {REMEDY}")
        return self.run_text(" ".join(arguments), self._place)

    def _change_folder(self, words: list[str]) -> None:
        """Record a `cd`, `pushd` or `popd`, and add it to the changes in force.

        It notes the unknowns of every variable, since it is not yet known which of them a later command will use.
        """
        state = self.state
        all_values = "".join(item for name in state.variables for item in items_of(state.get(name)))
        expressions = dict.fromkeys(unknown.text for unknown in state.unknowns_in(all_values))
        in_force = items_of(state.get(_FOLDER_CHANGES))
        state.set(_FOLDER_CHANGES, (*in_force, str(len(self._folder_changes))))
        change = FolderChange(words=words, depth=self._inner_shell_depth, evaluated_before=tuple(expressions))
        self._folder_changes.append(change)

    def _let(self, expressions: list[str]) -> Outcome:
        outcome = None
        for expression in expressions:
            outcome = self._arithmetic(expression)
        return outcome

    def _set(self, arguments: list[str]) -> None:
        """Follow `set -a`, `set +a` and `set -- ARGUMENTS`. Other options are passed over."""
        if arguments and arguments[0] in ("-a", "+a"):
            self._exports_all = arguments[0] == "-a"
        if "--" in arguments:
            self.state.set("@", tuple(arguments[arguments.index("--") + 1 :]))

    def _shift(self, arguments: list[str]) -> None:
        count = int(arguments[0]) if arguments and re.fullmatch(r"\d{1,9}", arguments[0]) else 1
        self.state.set("@", tuple(items_of(self.state.get("@"))[count:]))

    def _warn_of_sourcing(self, file: str) -> None:
        if not _SETS_UP_TOOLS.search(file):
            self._warn(f"{self.state.spell_out(file)} is not read, so whatever it sets is missed. {REMEDY}")

    def _jump(self, keyword: str, arguments: list[str]) -> None:
        """Raise a `Jump`, except for an `exit` that surely comes before any wanted command, as in a check of usage."""
        surely_runs = not self._undecided_depth and not self.state.skip_cause
        if keyword == "exit" and surely_runs and not self.script.commands and self._output is None:
            self._warn(f"with no arguments and no environment, bash would stop here. The rest is read. {REMEDY}")
            return
        if keyword in ("break", "continue") and arguments not in ([], ["1"]):
            where = f"{self.state.origin}, {self._place}"
            raise InputError(f"{where}: `{keyword}` of an outer loop is not followed. {REMEDY}")
        if not arguments:
            raise Jump(keyword, self._last_outcome)
        if arguments[0].isdecimal():
            raise Jump(keyword, outcome=arguments == ["0"])
        raise Jump(keyword, outcome=None)

    def _program(self, words: list[str], stdin: str | None) -> Outcome:
        """Note what a program prints or writes, and follow it further. Only a shell could tell whether it succeeds."""
        if self._output is not None:
            self._output.append(None if self._undecided_depth else builtins.output_of(self.state, words, stdin))
        if words[0] in ("echo", "printf"):
            return True
        if words[0] == "tee" and stdin is not None:
            self._write_file(words[-1], stdin, appends="-a" in words)
        self._start(words, stdin)
        return None

    def _start(self, words: list[str], stdin: str | None) -> None:
        """Read on inside a program that is another shell, and record any other program that is wanted."""
        if self._last_started and re.match(r"--\w", words[0]):
            self._continue_command(self._last_started, words)
        elif (text_index := inner_shell(words)) is not None:
            self.run_inner_shell(words[:text_index], words[text_index], words[text_index + 1 :])
        elif stdin is not None and words[0] == "sbatch":
            self._submit(words, stdin)
        elif stdin is not None and re.fullmatch(r"(.*/)?(ba)?sh", words[-1]):
            self.run_inner_shell([*words, "-c"], stdin, [])
        else:
            self._last_started = StartedCommand([*self._wrappers, *words])
            if self._is_wanted(self._last_started.words):
                self._record(self._last_started)

    def _continue_command(self, command: StartedCommand, flags: list[str]) -> None:
        """Add a line of flags to the command before it, whose backslash was probably forgotten."""
        # A line of flags with no command to continue, such as a pasted list of flags, has itself become `command`.
        if not command.words[0].startswith("--"):
            self._warn("bash would end the command before this line, but its flags are read as part of it.")
        command.words.extend(flags)
        recorded = self.script.commands
        is_recorded = bool(recorded) and recorded[-1] is command
        if self._is_wanted(flags) and not is_recorded:  # the earlier words were tested when they were met
            self._record(command)

    def _submit(self, words: list[str], job_script: str) -> None:
        """Read the script that `sbatch` takes from a here-document, with the variables that Slurm would set."""
        self.script.sbatch_lines.extend(sbatch_lines(job_script))
        self.script.slurm.update(sbatch_variables(job_script) | slurm_variables(words))
        self.state.variables.update({name: Variable(value) for name, value in self.script.slurm.items()})
        self.run_inner_shell([], job_script, [])

    def _record(self, command: StartedCommand) -> None:
        """Add a command to the script's, with the variables and the folder that it starts with."""
        state = self.state
        command.env.update(state.exported())
        for name, variable in state.variables.items():
            if isinstance(variable.value, str):
                command.variables[name] = variable.value
        # Where undecided branches differ in their `cd`s, merging them has put an unknown's marker in place of the
        # indices. That is not decimal, and becomes a change without words.
        command.folder_changes = [
            self._folder_changes[int(index)] if index.isdecimal() else FolderChange(words=[])
            for index in items_of(state.get(_FOLDER_CHANGES))
        ]
        self.script.commands.append(command)

    def run_inner_shell(self, wrappers: list[str], text: str, arguments: list[str]) -> None:
        """Follow `WRAPPERS TEXT ARGUMENTS`, whose wrappers end in `bash -c`. That shell sees only what is exported."""
        state = self.state
        outer_variables = state.variables
        outer_wrappers = self._wrappers
        outer_depth = self._inner_shell_depth
        variables = {
            name: variable
            for name, variable in outer_variables.items()
            if name.startswith("SLURM_") or name == _FOLDER_CHANGES
        }
        for name, value in environment_inside(wrappers, state.exported()).items():
            variables[name] = Variable(value, is_exported=True)
        variables["@"] = Variable(tuple(arguments[1:]))
        state.variables = ChainMap(variables)
        state.set("0", arguments[0] if arguments else "bash")
        self._wrappers = [*outer_wrappers, *wrappers]
        if wrappers:
            self._inner_shell_depth += 1
        try:
            self._in_subshell(lambda: self.run_text(text, self._place))
        finally:
            state.variables = outer_variables
            self._wrappers = outer_wrappers
            self._inner_shell_depth = outer_depth
            self._last_started = None


def _refuse_markers_in(text: str, origin: str) -> None:
    """Refuse a text that holds the characters which the reader uses for its own ends."""
    if UNKNOWN.search(text) or "\0" in text:
        raise InputError(f"{origin} holds characters that are not text.")


def _mend_pasted_text(text: str) -> tuple[str, int | None]:
    """Undo what copying from a web page does to a script: other line ends and spaces, and text after a backslash.

    Return the mended text, and the number of the first line whose backslash was mended, if any was.
    """
    lines = text.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ").split("\n")
    mended_lines = []
    first_mended = None
    for number, line in enumerate(lines, 1):
        is_comment = line.lstrip().startswith("#")
        mended = line if is_comment else _TEXT_AFTER_BACKSLASH.sub(r"\\", line)
        if mended != line and first_mended is None:
            first_mended = number
        mended_lines.append(mended)
    return "\n".join(mended_lines), first_mended


def read_script(text: str, origin: str, is_wanted: IsWanted) -> Script:
    """Read a script as bash would run it with no arguments and no environment. `origin` is its name.

    Secrets are the one thing taken from our environment. A script that Shardsmith wrote refers to a secret by its
    variable and does not hold it, so that variable gets its value here. The result then has the value wherever the
    script expands it. Only the warnings that `_Shell._warn` notes are redacted here.
    """
    _refuse_markers_in(text + origin, origin)
    slurm = sbatch_variables(text)
    variables = {**slurm, "0": origin, "BASH_SOURCE": origin}
    for secret, name in secret_variables(os.environ).items():
        if as_word(f"{MARK}{name}{MARK}") in text:  # as a script that we wrote refers to a secret
            variables[name] = secret
    shell = _Shell(origin, is_wanted)
    shell.state.variables.update({name: Variable(value) for name, value in variables.items()})
    shell.script.slurm.update(slurm)
    shell.script.sbatch_lines.extend(sbatch_lines(text))
    mended_text, mended_line = _mend_pasted_text(text)
    if text.startswith("#!") and mended_line is not None:
        shell.script.warnings.append(
            f"{origin}, line {mended_line}: what follows the \\ is skipped, which bash would not do."
        )
    with suppress(Jump):
        shell.run_text(mended_text)
    return shell.script


def read_inner_shell(
    words: list[str], text_index: int, origin: str, is_wanted: IsWanted, env: Mapping[str, str]
) -> Script:
    """Read a launch line whose word at `text_index` is the text of a `bash -c`, in the environment `env`."""
    _refuse_markers_in("".join(words), origin)
    shell = _Shell(origin, is_wanted)
    for name, value in env.items():
        if not UNKNOWN.search(value):
            shell.state.variables[name] = Variable(value, is_exported=True)
    shell.run_inner_shell(words[:text_index], words[text_index], words[text_index + 1 :])
    return shell.script

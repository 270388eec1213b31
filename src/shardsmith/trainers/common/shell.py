"""The commands that a script would start, found without running any of it."""

import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from shardsmith.config.secrets import MARK, as_word, secret_variables
from shardsmith.errors import InputError
from shardsmith.trainers.common import shell_builtins as builtins
from shardsmith.trainers.common.launch_line import inner_shell, passed_inside
from shardsmith.trainers.common.launch_sizes import sbatch_lines, sbatch_variables, slurm_variables
from shardsmith.trainers.common.shell_builtins import ASSIGNMENT, NAME
from shardsmith.trainers.common.shell_conditions import Test
from shardsmith.trainers.common.shell_flow import Flow, Jump, Outcome, Work
from shardsmith.trainers.common.shell_syntax import Source
from shardsmith.trainers.common.shell_values import REMEDY, UNKNOWN, Memory, Variable, items_of

if TYPE_CHECKING:
    from tree_sitter import Node

_SPACE_AFTER_BACKSLASH = re.compile(r"(?m)(?<!\\)\\(?:[ \t]++(?:#.*)?|#.*)$")
_ONLY_TOOLS = re.compile(r"activate|conda|bashrc|profile|modules|setvars")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_MOVES = "<cd>"  # a variable that no script can name, so that subshells and branches treat the folder as any other


class Move(NamedTuple):
    """A change of the working folder."""

    words: list[str]  # of a `cd`, `pushd` or `popd`. Empty where only a shell could tell whether there is one
    depth: int = 0  # how many `bash -c` it is inside
    held: tuple[str, ...] = ()  # what was left to a shell, and is already in a variable by then


class Started(NamedTuple):
    words: list[str]
    env: dict[str, str]  # exported, or set in front of it
    moves: list[Move]  # on the way to it
    variables: dict[str, str]  # also those that are not exported


class Script(NamedTuple):
    commands: list[Started]
    files: dict[str, str]  # that it writes
    warnings: list[str]
    slurm: dict[str, str]  # the variables that follow from its #SBATCH lines
    memory: Memory  # which knows the unknowns in those
    sbatch_lines: list[str]


class _Shell(Flow):
    def __init__(self, origin: str, is_wanted: Callable[[list[str]], bool]) -> None:
        super().__init__(origin, self._output_of)
        self.script, self._is_wanted = Script([], {}, [], {}, self.memory, []), is_wanted
        self._functions: dict[str, tuple[Source, Node]] = {}
        self._shadowed: list[dict[str, Variable]] = []  # by each running function's locals
        self._wrappers: list[str] = []  # in front of the `bash -c` that we are in
        self._output: list[str | None] | None = None  # what is printed, where that matters
        self._last: Started | None = None  # which a line that begins with a flag continues
        self._exports_all = False
        self._moves: list[Move] = []  # all that were met. The variable `_MOVES` has the numbers of those in force
        self._depth = 0  # of `bash -c`
        self._handlers |= {
            **dict.fromkeys(("command", "redirected_statement", "unset_command", "list", "pipeline"), self._redirected),
            "variable_assignment": self._assignment,
            "declaration_command": self._declaration,
            "function_definition": self._define,
        }

    def _warn(self, sentence: str) -> None:
        self.script.warnings.append(f"{self.memory.origin}, {self._place}: {sentence}")

    @contextmanager
    def _printing_to(self, output: list[str | None] | None) -> Iterator[None]:
        before, self._output = self._output, output
        try:
            yield
        finally:
            self._output = before

    def _output_of(self, text: str) -> str | None:
        output: list[str | None] = []
        with self._printing_to(output):
            self._apart(lambda: self.run_text(text, self._place))
        return None if None in output or text.lstrip().startswith("<") else "".join(map(str, output)).rstrip("\n")

    def _pipeline(self, node: "Node", redirects: Sequence["Node"] = ()) -> Outcome:
        """What goes in at the start is not followed through."""
        for part in [part for part in self._source.parts(node) if part.is_named]:
            with self._printing_to(None):
                self._apart(lambda: self._redirected(part, redirects if part.end_byte == node.end_byte else ()))  # noqa: B023
        if self._output is not None:
            self._output.append(None)
        return None

    def _list(self, node: "Node", redirects: Sequence["Node"]) -> Outcome:
        """The grammar hangs the last command's redirections on the whole list."""
        about = self._source.between(node.start_byte, min(node.children[0].end_byte, node.start_byte + 60))
        links: list[tuple[str, Node, Sequence[Node]]] = []
        while node.type == "list":
            left, sign, right = self._source.parts(node)
            links.append((sign.type, right, () if links else redirects))
            node = left
        outcome = self._run(node)
        for kind, right, own in reversed(links):
            outcome = self._link(outcome, kind, lambda: self._redirected(right, own), about)  # noqa: B023
        return outcome

    def _link(self, outcome: Outcome, sign: str, work: Work, about: str) -> Outcome:
        """In `mkdir out && cd out`, the first command is taken to succeed as far as the folder goes."""
        moves = [self.memory.variable(_MOVES)]

        def noting_the_folder() -> Outcome:
            result = work()
            moves.append(self.memory.variable(_MOVES))
            return result

        result = super()._link(outcome, sign, noting_the_folder, about)
        if sign == "&&" and moves[-1] != moves[0]:
            self.memory.variables[_MOVES] = moves[-1]
        return result

    def _move(self, words: list[str]) -> None:
        memory = self.memory
        values = [item for name in memory.variables for item in items_of(memory.get(name))]
        held = dict.fromkeys(one.text for one in memory.unknowns_in("".join(values)))
        memory.set(_MOVES, (*items_of(memory.get(_MOVES)), str(len(self._moves))))
        self._moves.append(Move(words, self._depth, tuple(held)))

    def _assignment(self, node: "Node", declare: Callable[[str], None] = lambda name: None) -> Outcome:
        if not (found := ASSIGNMENT.fullmatch(self._text(node))):
            raise self._source.refusal(node)
        name, index, adds, typed = found.groups()
        value: str | tuple[str, ...]
        if (last := self._source.parts(node)[-1]).type == "array":
            value = tuple(self._words.fields(self._source.words(self._source.parts(last)[1:-1])))
        else:
            value = self._words.text("".join(self._source.words([last])) if last.type == "string" else typed)
        declare(name)
        builtins.assign(self.memory, name, value, bool(adds), index and self._words.text(index))
        if self._exports_all:
            self.memory.variables[name] = self.memory.variable(name)._replace(is_exported=True)
        return None if re.search(r"\$\((?!\()|`", typed) and UNKNOWN.search("".join(value)) else True

    def _declaration(self, node: "Node") -> Outcome:
        keyword, *parts = self._source.parts(node)
        memory, names = self.memory, []
        plain = self._words.fields(self._source.words(part for part in parts if part.type != "variable_assignment"))
        options = {"export": "gx", "readonly": "gr"}.get(keyword.type, "")
        options += "".join(word[1:] for word in plain if word.startswith("-"))

        def declare(name: str) -> None:
            if self._shadowed and "g" not in options and name not in self._shadowed[-1]:
                self._shadowed[-1][name] = memory.variable(name)
                memory.variables[name] = Variable("", memory.variable(name).is_exported)
            one = memory.variable(name)
            if "A" in options and not isinstance(one.value, dict):
                one = one._replace(value={})
            elif "a" in options and not one.value:
                one = one._replace(value=())
            is_exported = "n" not in options if "x" in options else one.is_exported
            memory.variables[name] = one._replace(is_exported=is_exported, is_integer=one.is_integer or "i" in options)
            names.append(name)

        for part in parts:
            if part.type == "variable_assignment":
                self._assignment(part, declare)
        for word in plain:
            if found := ASSIGNMENT.fullmatch(word):
                declare(found[1])
                builtins.assign(memory, found[1], found[4], bool(found[3]), found[2])
            elif NAME.fullmatch(word) and "f" not in options:
                declare(word)
        for name in names:
            if keyword.type != "export" and re.search("[nlu]", options):
                if "n" in options:
                    self._warn(f"what is set through the reference {name} is not followed. {REMEDY}")
                memory.forget(name, f"`{keyword.type} -{options}` on {self._place} is not worked out here")
            if "r" in options:
                memory.variables[name] = memory.variable(name)._replace(is_readonly=True)
        return True

    def _define(self, node: "Node") -> Outcome:
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        if name is None or body is None:
            raise self._source.refusal(node)
        if self._forks and self._text(name) in self._functions:
            self._warn(f"only a shell could tell which {self._text(name)}() is meant, so this is taken. {REMEDY}")
        self._functions[self._text(name)] = self._source, body
        return True

    def _call(self, words: list[str]) -> Outcome:
        memory, doubt = self.memory, self.memory.doubt
        self._shadowed.append({"@": memory.variable("@")})
        memory.variables["@"] = Variable(tuple(words[1:]))
        try:
            with memory.nested():
                outcome = self._run_in(*self._functions[words[0]])
        except Jump as jump:
            if jump.kind != "return":
                raise
            outcome = jump.outcome
        finally:
            memory.variables.update(self._shadowed.pop())
        outcome, memory.doubt = outcome if memory.doubt == doubt else None, doubt
        return outcome

    def _redirected(self, node: "Node", outer: Sequence["Node"] = ()) -> Outcome:
        """The grammar also hangs on a redirection whatever follows it on the line."""
        source, parts = self._source, self._source.parts(node)
        redirects = [*(part for part in parts if part.type in _REDIRECTS), *outer]
        if node.type == "redirected_statement":
            return True if parts[0].type in _REDIRECTS else self._redirected(parts[0], redirects)
        if node.type in ("list", "pipeline"):
            return self._list(node, outer) if node.type == "list" else self._pipeline(node, outer)
        given, target, adds, sequel = None, None, False, []
        more: list[Node] = []
        for redirect in redirects:
            inside = source.parts(redirect)
            sign = next(part.type for part in inside if not part.is_named)
            if redirect.type == "heredoc_redirect":
                given = self._document(inside)
                redirects += [part for part in inside if part.type in _REDIRECTS]
                more += redirect.children_by_field_name("argument")
                sequel = [(part.type, part.next_named_sibling) for part in inside if part.type in ("&&", "||")]
                sequel += [("|", part) for part in inside if part.type == "pipeline"]
            elif redirect.type == "herestring_redirect":
                given = self._words.text(self._text(inside[-1])) + "\n"
            elif places := redirect.children_by_field_name("destination"):
                typed = source.words(places)
                more += [one for one in places if one.start_byte >= places[0].start_byte + len(typed[0].encode())]
                if sign in (">", ">>", "&>", ">|") and self._text(inside[0]) in (sign, "1"):
                    target, adds = self._words.text(typed[0]), sign == ">>"
        output: list[str | None] = []
        with self._printing_to(self._output if target is None else output):
            is_simple = node.type in ("command", "unset_command")
            outcome = self._simple([*parts, *more], given) if is_simple else self._run(node)
        if target is not None:
            self._write(target, output, adds)
        for sign, after in sequel:
            if after and sign == "|":
                self._run(after)
            elif after:
                outcome = self._link(outcome, sign, lambda: self._run(after), self._text(node))  # noqa: B023
        return outcome

    def _document(self, parts: list["Node"]) -> str:
        typed = {part.type: part for part in parts}
        if "heredoc_body" not in typed:
            return ""
        body = self._text(typed["heredoc_body"])
        body = re.sub(r"(?m)^\t+", "", body) if "<<-" in typed else body
        is_literal = re.search(r"['\"\\]", self._text(typed["heredoc_start"]))
        return body if is_literal else self._words.text(body.replace('\\"', '\\\\"'), is_quoted=True)

    def _write(self, name: str, output: list[str | None], adds: bool) -> None:
        files = self.script.files
        before, text = files.pop(name, None), "".join(map(str, output))
        if None in output or (adds and before is None) or (self._forks and before not in (None, text)):
            return
        files[name] = str(before) * adds + text
        self.memory.spend(len(files[name]))

    def _simple(self, parts: list["Node"], given: str | None) -> Outcome:
        settings = [part for part in parts if part.type == "variable_assignment"]
        typed = self._source.words(part for part in parts if part.type not in ("variable_assignment", *_REDIRECTS))
        if any(part.type == "subshell" for part in parts[1:]):
            if typed[0] != "time":
                raise self._source.refusal(parts[-1])
            return self._run(parts[-1])
        self.memory.spend(sum(map(len, typed)))
        place, words = self._place, self._words.fields(typed)
        while words[:1] in (["time"], ["exec"], ["builtin"], ["$"]):  # the last is a pasted prompt
            words = words[1:]
        before = {
            found[0]: self.memory.variable(found[0]) for one in settings if (found := NAME.match(self._text(one)))
        }
        for setting in settings:
            self._assignment(setting)
        if not words:
            return True
        self.memory.variables.update({name: self.memory.variable(name)._replace(is_exported=True) for name in before})
        self._place = place
        try:
            return self._call(words) if words[0] in self._functions else self._command(words, given)
        finally:
            self.memory.variables.update(before)

    def _command(self, words: list[str], given: str | None) -> Outcome:
        memory, (name, *rest) = self.memory, words
        match name:
            case ":" | "true" | "false":
                return name != "false"
            case "test" | "[":
                return Test(rest[: -1 if name == "[" else None], False, memory, self._words).outcome()
            case "eval":
                if (given_by := memory.unknowns_in("".join(rest)[:1])) and not _ONLY_TOOLS.search(given_by[0].text):
                    self._warn(f"whatever this eval sets is missed, since {given_by[0].cause}. {REMEDY}")
                return self.run_text(" ".join(rest), self._place)
            case "cd" | "pushd" | "popd":
                self._move(words)
                return self._program(words[:1], given)
            case "let":
                return [None, *map(self._sum, rest)][-1]
            case "unset":
                builtins.unset(memory, rest)
            case "set":
                self._exports_all = {"-a": True, "+a": False}.get("".join(rest[:1]), self._exports_all)
                if "--" in rest:
                    memory.set("@", tuple(rest[rest.index("--") + 1 :]))
            case "shift":
                count = int(rest[0]) if rest and re.fullmatch(r"\d{1,9}", rest[0]) else 1
                memory.set("@", tuple(items_of(memory.get("@"))[count:]))
            case "getopts" if not memory.get("@"):
                return False
            case "read" | "mapfile" | "readarray" | "getopts" | "printf" if name != "printf" or rest[:1] == ["-v"]:
                return builtins.read(memory, words, given, self._place)
            case "source" | "." if rest:
                if not _ONLY_TOOLS.search(rest[0]):
                    self._warn(f"{memory.spelled(rest[0])} is not read, so whatever it sets is missed. {REMEDY}")
                return None
            case "exit" if not self._forks and not memory.doubt and not self.script.commands and self._output is None:
                self._warn(f"with no arguments and no environment, bash would stop here. The rest is read. {REMEDY}")
            case "break" | "continue" if rest not in ([], ["1"]):
                raise InputError(f"{memory.origin}, {self._place}: `{name}` of an outer loop is not followed. {REMEDY}")
            case "exit" | "return" | "break" | "continue":
                raise Jump(name, (rest == ["0"] if rest[0].isdecimal() else None) if rest else self._outcome)
            case _:
                return self._program(words, given)
        return True

    def _program(self, words: list[str], given: str | None) -> Outcome:
        memory, last = self.memory, self._last
        if self._output is not None:
            self._output.append(None if self._forks else builtins.printed(memory, words, given))
        if words[0] in ("echo", "printf"):
            return True
        if words[0] == "tee" and given is not None:
            self._write(words[-1], [given], "-a" in words)
        if last and re.match(r"--\w", words[0]):
            if not last.words[0].startswith("--"):
                self._warn("bash would end the command before this line, but its flags are read as part of it.")
            last.words.extend(words)
            if self._is_wanted(words) and not any(last is one for one in self.script.commands[-1:]):
                self._keep(last)
        elif (at := inner_shell(words)) is not None:
            self.run_inside(words[:at], words[at], words[at + 1 :])
        elif given is not None and words[0] == "sbatch":
            self.script.sbatch_lines.extend(sbatch_lines(given))
            self.script.slurm.update(sbatch_variables(given) | slurm_variables(words))
            memory.variables.update({name: Variable(value) for name, value in self.script.slurm.items()})
            self.run_inside([], given, [])
        elif given is not None and re.fullmatch(r"(.*/)?(ba)?sh", words[-1]):
            self.run_inside([*words, "-c"], given, [])
        else:
            self._last = Started([*self._wrappers, *words], {}, [], {})
            if self._is_wanted(self._last.words):
                self._keep(self._last)
        return None

    def _keep(self, started: Started) -> None:
        memory = self.memory
        started.env.update(memory.exported())
        started.variables.update({name: v.value for name, v in memory.variables.items() if isinstance(v.value, str)})
        numbers = items_of(memory.get(_MOVES))
        started.moves[:] = [self._moves[int(number)] if number.isdecimal() else Move([]) for number in numbers]
        self.script.commands.append(started)

    def run_inside(self, wrappers: list[str], text: str, arguments: list[str]) -> None:
        """In another shell, which sees only what is exported."""
        memory = self.memory
        outside, wrapped = memory.variables, self._wrappers
        inherited = {name: one for name, one in outside.items() if name.startswith("SLURM_") or name == _MOVES}
        passed = {name: Variable(value, True) for name, value in passed_inside(wrappers, memory.exported()).items()}
        memory.variables = ChainMap(inherited | passed | {"@": Variable(tuple(arguments[1:]))})
        memory.set("0", arguments[0] if arguments else "bash")
        self._wrappers = [*wrapped, *wrappers]
        depth = self._depth
        if wrappers:
            self._depth += 1
        try:
            self._apart(lambda: self.run_text(text, self._place))
        finally:
            memory.variables, self._wrappers, self._last = outside, wrapped, None
            self._depth = depth


def _start(origin: str, is_wanted: Callable[[list[str]], bool], text: str, variables: Mapping[str, Variable]) -> _Shell:
    if UNKNOWN.search(text) or "\0" in text:
        raise InputError(f"{origin} holds characters that are not text.")
    shell = _Shell(origin, is_wanted)
    shell.memory.variables.update(variables)
    return shell


def read_script(text: str, origin: str, is_wanted: Callable[[list[str]], bool]) -> Script:
    known = {**(slurm := sbatch_variables(text)), "0": origin, "BASH_SOURCE": origin}
    for secret, name in secret_variables(os.environ).items():
        if as_word(f"{MARK}{name}{MARK}") in text:  # as a script that we wrote refers to a secret
            known[name] = secret
    shell = _start(origin, is_wanted, text + origin, {name: Variable(value) for name, value in known.items()})
    shell.script.slurm.update(slurm)
    shell.script.sbatch_lines.extend(sbatch_lines(text))
    lines = text.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ").split("\n")  # as web pages give them
    mended = [line if line.lstrip().startswith("#") else _SPACE_AFTER_BACKSLASH.sub(r"\\", line) for line in lines]
    if text.startswith("#!") and mended != lines:
        number = next(at for at, (one, other) in enumerate(zip(lines, mended, strict=True), 1) if one != other)
        shell.script.warnings.append(
            f"{origin}, line {number}: what follows the \\ is skipped, which bash would not do."
        )
    with suppress(Jump):
        shell.run_text("\n".join(mended))
    return shell.script


def read_inner_shell(
    words: list[str], at: int, origin: str, is_wanted: Callable[[list[str]], bool], env: Mapping[str, str]
) -> Script:
    """Of a line whose word `at` is the text of a `bash -c`."""
    variables = {name: Variable(value, True) for name, value in env.items() if not UNKNOWN.search(value)}
    shell = _start(origin, is_wanted, "".join(words), variables)
    shell.run_inside(words[:at], words[at], words[at + 1 :])
    return shell.script

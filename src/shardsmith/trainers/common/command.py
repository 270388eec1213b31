"""A command line or launch script: which words are the launcher's, the entry point, and the trainer's flags."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from shardsmith.config.imported import Unhonoured
from shardsmith.config.secrets import Secrets, secret_variables, secrets_in_words
from shardsmith.errors import InputError, some_of
from shardsmith.trainers.common import launch_line
from shardsmith.trainers.common.command_text import command_text
from shardsmith.trainers.common.flags import respelled
from shardsmith.trainers.common.launch_line import SETTING, inner_shell, program
from shardsmith.trainers.common.launch_places import PLACE_VARIABLES, with_open_places
from shardsmith.trainers.common.launch_sizes import read_launch_sizes
from shardsmith.trainers.common.other_tools import refuse_tool_in
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.shell import Move, Script, Started, read_inner_shell, read_script
from shardsmith.trainers.common.shell_values import REMEDY, UNKNOWN, Memory

_TELLING = re.compile(
    r"--(num.layers|hidden.size|seq.length|(micro.|global.)?batch.size|.*parallel.size|lr|data.path)\b"
    r"|--(job|training|parallelism)\.\w|--module$"
)
_TRAINERS_SCRIPT = re.compile(r"(.*/)?pretrain\w*\.py|torchtitan\.train")
_HOLDS_FLAGS = re.compile(r"args|opt(ion)?s|flags|params|extra|\[[@*]\]", re.IGNORECASE)
_TAKES_SEVERAL = re.compile(r"--.*(path|rampup|range|betas)")
_MAX_NAMED = 8


class Command(NamedTuple):
    origin: str
    launcher: list[str]  # the words after a `bash -c` in it are those of that shell's command
    entrypoint: str | None
    flags: list[str]  # as typed
    env: dict[str, str]
    unresolved: set[str]  # pieces of those words that are left to a shell
    files: dict[str, str]  # that the script writes
    unread: list[tuple[str, str]]  # sets of flags that only a shell could work out, and why
    slurm: Mapping[str, str] = MappingProxyType({})  # the variables of its allocation
    python: str | None = None
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    causes: Mapping[str, str] = MappingProxyType({})  # by flag as typed: why its value was left to a shell
    sbatch_lines: tuple[str, ...] = ()
    moves: tuple[Move, ...] = ()  # to the folder in which it starts
    secrets: Mapping[str, str] = MappingProxyType({})  # that the script's variables hold, with their names

    def read_launcher(self, reading: Reading) -> None:
        for flags, cause in self.unread:
            reading.warn(
                f"{self.origin}: only a shell could work out {flags}, so those flags are left out: {cause}. {REMEDY}"
            )
            name = "flags_of_" + "".join(re.findall(r"\w+", flags)[:1])
            reading.imported.unhonoured.append(
                Unhonoured(name, None, f"only a shell could work them out: {cause}", True)
            )
        plain = [word for word in self.flags if "$" in word or "`" in word]
        plain = [word for word in plain if not any(piece in word for piece in self.unresolved)]
        reading.plain_words.update(plain, (word.partition("=")[2] for word in plain))
        reading.imported.warnings += self.warnings
        reading.imported.remarks += self.remarks
        reading.imported.start_folder = _folder_after(self.moves)
        options = " ".join(self.sbatch_lines).split()
        reading.imported.secrets |= secrets_in_words([*self.launcher, *options]) | dict(self.secrets)
        read_launch_sizes(reading, self.origin, self.launcher, self.slurm, self.env)
        if "backend.setup" not in reading.later:
            reading.assume("backend.python", self.python)
        if names := ", ".join(launch_line.environments_in(self.launcher)):
            reading.warn(
                f"{self.origin}: trials and runs do not go through {names}. Start Shardsmith inside it, "
                "or set backend.python or backend.setup."
            )
        if names := ", ".join(launch_line.watchers_in(self.launcher)):
            reading.remark(f"{self.origin}: trials and runs do not go through {names}.")

    def text(self, secrets: Secrets | None = None) -> str:
        """Return it as a script for bash, which takes these secrets from its environment."""
        return command_text(self, secrets or {})


def _score(words: list[str]) -> int:
    """How much it looks like the start of a trainer."""
    is_started = any(re.match(r"python|torchrun|deepspeed", program(word)) for word in words)
    has_script = is_started and any(map(_TRAINERS_SCRIPT.fullmatch, words))
    has_script |= any(program(word) == "run_train.sh" for word in words)  # torchtitan's, which needs no flag
    return 2 * sum(bool(_TELLING.match(word)) for word in words) + has_script


def _is_wanted(words: list[str]) -> bool:
    return _score(words) > 0 or words[0].startswith("--")


def find_command(text: str, origin: str) -> Command:
    script = read_script(text, origin, _is_wanted)
    if (command := _best(script)) is None:
        refuse_tool_in(text.splitlines(), origin)
        raise InputError(
            f"{origin} is no config that Shardsmith knows: not YAML, JSON or a hostfile, and no script in which a "
            f"trainer's flags can be found.{f' {REMEDY}' * bool(re.search('[$]|^#!', text))}"
        )
    takes_its_place_from_outside = any(map(PLACE_VARIABLES.fullmatch, script.memory.taken_as_unset))
    return _for_any_node(command) if takes_its_place_from_outside else command


def command_of(words: list[str], origin: str) -> Command:
    """Of words that a shell has already expanded."""
    env, words = _leading_settings(words)
    if not words:
        raise InputError("No command follows --. Put the launch line there, as in `-- torchrun pretrain_gpt.py ...`.")
    command = None
    if (at := inner_shell(words)) is not None:
        command = _best(read_inner_shell(words, at, origin, _is_wanted, {**os.environ, **env}))
    elif _is_wanted(words):
        command = _split(words, env, origin)
    if command is None:
        refuse_tool_in([" ".join(words)], origin)
        raise InputError(
            f"{origin}, `{shlex.join(words)[:60]}`, starts no trainer whose flags Shardsmith knows. If it runs a "
            "script of yours, put `shardsmith plan --` in front of the launch line inside that. To tune any other "
            "program, see backend.kind=command."
        )
    env |= {name: value for name, value in command.env.items() if os.environ.get(name) != value}
    python = launch_line.python_in(command.launcher, env)
    slurm = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")}
    return _for_any_node(command._replace(env=env, slurm=slurm, python=None if python == sys.executable else python))


def _for_any_node(command: Command) -> Command:
    """Leaves the node's rank and the first node's address to the shell that will start the command."""
    launcher, expressions = with_open_places(command.launcher, command.slurm)
    return command._replace(
        launcher=launcher,
        env={name: value for name, value in command.env.items() if not PLACE_VARIABLES.fullmatch(name)},
        unresolved=command.unresolved | expressions,
    )


def _leading_settings(words: list[str]) -> tuple[dict[str, str], list[str]]:
    env, start = {}, 0
    for word, after in zip(words, [*words[1:], ""], strict=False):
        if found := SETTING.fullmatch(word):
            env[found[1]] = found[2]
        elif program(word) != "env" or after.startswith("-"):
            break
        start += 1
    return env, words[start:]


def _best(script: Script) -> Command | None:
    scores = [_score(started.words) for started in script.commands]
    best, scored = max(scores, default=0), list(zip(script.commands, scores, strict=True))
    entries = [one.words[at] if (at := _entry(one.words)) >= 0 else None for one in script.commands]
    wanted = {entry for entry, score in zip(entries, scores, strict=True) if entry and score == best}
    found = [
        _spelled_out(one, script)
        for (one, score), entry in zip(scored, entries, strict=True)
        if score == best or (score > 1 and entry in wanted)
    ]
    if len(different := {tuple(respelled(command.flags)) for command in found}) > 1:
        raise InputError(
            f"{script.memory.origin} holds {len(different)} different training commands. Keep one. {REMEDY}"
        )
    if found and any(command.launcher != found[0].launcher for command in found):
        sentence = f"{script.memory.origin} may start the trainer in several ways, and the first is taken. {REMEDY}"
        return found[0]._replace(warnings=(*found[0].warnings, sentence))
    return next(iter(found), None)


def _is_entry(words: list[str], place: int) -> bool:
    """A script, or the module after `-m`."""
    is_module = words[place - 1 : place] in (["-m"], ["--module"]) and bool(re.fullmatch(r"[\w.]+", words[place]))
    is_launcher = re.match(r"torch\.distributed|deepspeed|accelerate|(block|cyclic|arbitrary|\d+)$", words[place])
    return (words[place].endswith(".py") and not words[place].startswith("-")) or (is_module and not is_launcher)


def _entry(words: list[str]) -> int:
    """Failing those, the last word before the flags that is no option's value."""
    first = next((place for place, word in enumerate(words) if _TELLING.match(word)), len(words))
    if (entry := next((place for place in range(first) if _is_entry(words, place)), None)) is not None:
        return entry
    if words[0].startswith("--"):
        return -1
    is_value = [False, *(word.startswith("-") and "=" not in word for word in words)]
    return max((at for at in range(first) if not words[at].startswith("-") and not is_value[at]), default=-1)


def _split(words: list[str], env: dict[str, str], origin: str) -> Command:
    if "--" in words and (ours := [at for at, word in enumerate(words) if program(word) == "shardsmith"]):
        words = [*words[: ours[0]], *words[words.index("--") + 1 :]]  # a script that already has us in front
    entry = _entry(words)
    launcher, entrypoint = (words[:entry], words[entry]) if entry >= 0 else ([], None)
    return Command(
        origin, launcher, entrypoint, words[entry + 1 :], env | launch_line.settings_in(launcher), set(), {}, []
    )


def _stands_for_flags(word: str, before: list[str], memory: Memory) -> bool:
    """`before` is the last flag, with its values so far."""
    unknowns = memory.unknowns_in(word)
    if any(one.holds_flags for one in unknowns) or (unknowns and re.match(r"--[\w-]*$", UNKNOWN.split(word)[0])):
        return True
    if not UNKNOWN.fullmatch(word):
        return False
    has_its_value = not before or ((len(before) > 1 or "=" in before[0]) and not _TAKES_SEVERAL.match(before[0]))
    return has_its_value or bool(unknowns[0].text.startswith("${") and _HOLDS_FLAGS.search(unknowns[0].text))


def _spelled_out(started: Started, script: Script) -> Command:
    memory, origin = script.memory, script.memory.origin
    env, words = _leading_settings(started.words)
    command = _split(words or started.words, started.env | env, origin)
    groups: list[list[str]] = [[]]
    unread, causes = {}, {}
    for word in command.flags:
        if _stands_for_flags(word, groups[-1], memory):
            unread[memory.spelled(word)[:80]] = memory.unknowns_in(word)[0].cause
            continue
        groups += [[]] * word.startswith("--")
        groups[-1].append(word)
        if cause := next((one.cause for one in memory.unknowns_in(word) if one.cause), None):
            causes[memory.spelled(groups[-1][0].partition("=")[0])] = cause
    unread |= {one.text: one.cause for one in memory.unknowns_in(command.entrypoint or "") if one.holds_flags}
    for before, word in pairwise(["", *command.launcher]):
        is_a_value = before.startswith("-") and "=" not in before and not memory.has_flags(word)
        if UNKNOWN.fullmatch(word) and not is_a_value:
            causes[f"the launcher's {memory.spelled(word)[:60]}"] = memory.unknowns_in(word)[0].cause
    flags, on_the_line = [word for group in groups for word in group], set(words)

    def is_spent(value: str) -> bool:
        """Exported only to carry a part of the line into another shell."""
        own = [word for word in value.split() if word.startswith("--")]
        return bool(own) and on_the_line.issuperset(own)

    def is_used(secret: str) -> bool:
        return not UNKNOWN.search(secret) and any(secret in word for word in [*words, *started.env.values()])

    of_moves = [word for move in started.moves for word in move.words]
    warnings, remarks = list(dict.fromkeys(script.warnings))[:_MAX_NAMED], []
    if causes:
        named = some_of([f"{flag} ({cause})" for flag, cause in causes.items()], _MAX_NAMED)
        warnings.insert(0, f"{origin}: only a shell could work out the value of {named}. {REMEDY}")
    if memory.taken_as_unset:
        unset = some_of([f"${name}" for name in memory.taken_as_unset], _MAX_NAMED)
        remarks.append(f"{origin} is read with nothing given for {unset}.")
    return command._replace(
        launcher=list(map(memory.spelled, command.launcher)),
        entrypoint=command.entrypoint and memory.spelled(command.entrypoint),
        flags=list(map(memory.spelled, flags)),
        env={name: value for name, value in command.env.items() if not UNKNOWN.search(value) and not is_spent(value)},
        unresolved={one.text for one in memory.unknowns_in("".join([*words, *of_moves]))},
        sbatch_lines=tuple(script.sbatch_lines),
        moves=tuple(move._replace(words=list(map(memory.spelled, move.words))) for move in started.moves),
        secrets={secret: name for secret, name in secret_variables(started.variables).items() if is_used(secret)},
        files={memory.spelled(name): memory.spelled(text) for name, text in script.files.items()},
        unread=list(unread.items()),
        causes=causes,
        slurm=script.slurm,
        warnings=tuple(warnings),
        remarks=tuple(remarks),
    )


def _folder_after(moves: Sequence[Move]) -> str | None:
    """Follow a script's changes of folder from where it is started. Return None where only a shell could."""
    folders: list[Path | None] = [Path()]  # as `pushd` stacks them
    for move in moves:
        name, *words = move.words or [""]
        if name == "popd":
            folders = folders[:-1] or folders
            continue
        target = next((word for word in words if not word.startswith("-")), None)
        reached = None
        if target is not None and "$" not in target and "`" not in target:
            path = Path(target).expanduser()
            reached = path if path.is_absolute() else folders[-1] and folders[-1] / path
        if name != "pushd":
            folders.pop()
        folders.append(reached)
    return None if folders[-1] is None else str(folders[-1])

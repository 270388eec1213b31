"""Finds the training command in a launch script or line, and splits it into launcher, entry point and flags.

In `srun torchrun --nnodes=2 pretrain_gpt.py --lr 1e-4`, the entry point is `pretrain_gpt.py`. All the words before it
are the launcher, and all those after it are the flags.

The script is read by `shell.py`, which runs nothing, and defines *unknown*, *marker* and *cause*. A value is *left to a
shell* if it holds an unknown, such as `$(hostname)`. A `Command` keeps that as the text that was typed.
"""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from shardsmith.config.imported import Rendezvous, Unhonoured
from shardsmith.config.secrets import Secrets, secret_variables, secrets_in_words
from shardsmith.errors import InputError, some_of
from shardsmith.trainers.common import launch_line
from shardsmith.trainers.common.command_text import command_text
from shardsmith.trainers.common.flags import respelled
from shardsmith.trainers.common.launch_line import SETTING, inner_shell, program
from shardsmith.trainers.common.launch_places import PLACE_VARIABLES, rendezvous_in_line, with_open_places
from shardsmith.trainers.common.launch_sizes import read_launch_sizes
from shardsmith.trainers.common.other_tools import refuse_tool_in
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.shell import FolderChange, Script, StartedCommand, read_inner_shell, read_script
from shardsmith.trainers.common.shell_values import EXCERPT_LENGTH, REMEDY, UNKNOWN, ShellState

# The flags and scripts by which a trainer's command is recognised.
_TRAINER_FLAG = re.compile(
    r"--(num.layers|hidden.size|seq.length|(micro.|global.)?batch.size|.*parallel.size|lr|data.path)\b"
    r"|--(job|training|parallelism)\.\w|--module$"
)
_TRAINER_SCRIPT = re.compile(r"(.*/)?pretrain\w*\.py|torchtitan\.train")
_POINTS_PER_FLAG = 2  # of a command's score. A trainer's script adds one
# What may follow a `-m` without being the entry point: a launcher's module, or the value of srun's own `-m`.
_NO_ENTRY_MODULE = re.compile(r"torch\.distributed|deepspeed|accelerate|(block|cyclic|arbitrary|\d+)$")
_VARIABLE_OF_FLAGS = re.compile(r"args|opt(ion)?s|flags|params|extra|\[[@*]\]", re.IGNORECASE)
_FLAG_WITH_SEVERAL_VALUES = re.compile(r"--.*(path|rampup|range|betas)")
_MAX_NAMED = 8  # warnings about a script, and names in one of them
_UNREAD_EXCERPT_LENGTH = 80


class Command(NamedTuple):
    """A trainer's command line, with all that is needed to read its settings and to write it back as a script."""

    origin: str  # the script's name, for messages
    launcher: list[str]  # the words after a `bash -c` in it are those of that shell's command
    # A script or a module. None for a bare list of flags.
    entrypoint: str | None
    flags: list[str]  # as typed
    env: dict[str, str]
    unresolved: set[str]  # the expressions in those words that are left to a shell
    files: dict[str, str]  # that the script writes: their texts, by name
    # The expressions that may stand for whole flags and could not be worked out, such as `${EXTRA_ARGS}`, each with the
    # cause. They are left out of `flags`.
    unread: list[tuple[str, str]]
    slurm: Mapping[str, str] = MappingProxyType({})  # the variables of its allocation
    python: str | None = None  # that the line would run, where that is known and is not ours
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    causes: Mapping[str, str] = MappingProxyType({})  # by flag as typed: why its value was left to a shell
    sbatch_lines: tuple[str, ...] = ()
    folder_changes: tuple[FolderChange, ...] = ()  # that lead to the folder in which it starts
    secrets: Mapping[str, str] = MappingProxyType({})  # that the script's variables hold, with their names
    rendezvous: Rendezvous = Rendezvous()  # this node's place, which only a line after `--` can tell

    def read_launcher(self, reading: Reading) -> None:
        """Add to a reading all that the command says apart from the trainer's flags, such as its nodes and Python."""
        self._report_unread_flags(reading)
        for word in self.flags:
            looks_unexpanded = "$" in word or "`" in word
            if looks_unexpanded and not any(expression in word for expression in self.unresolved):
                # The script quoted this `$` or backtick, so it is only text. Keep the word, and its part after any `=`.
                reading.plain_words.update([word, word.partition("=")[2]])
        reading.imported.warnings += self.warnings
        reading.imported.remarks += self.remarks
        reading.imported.start_folder = _folder_after(self.folder_changes)
        sbatch_words = " ".join(self.sbatch_lines).split()
        reading.imported.secrets |= secrets_in_words([*self.launcher, *sbatch_words]) | dict(self.secrets)
        read_launch_sizes(reading, self.origin, self.launcher, self.slurm, self.env)
        self._read_rendezvous(reading)
        if "backend.setup" not in reading.later:
            reading.assume("backend.python", self.python)
        if environments := ", ".join(launch_line.environments_in(self.launcher)):
            reading.warn(
                f"{self.origin}: trials and runs do not go through {environments}. Start Shardsmith inside it, "
                "once on each node, or set backend.python or backend.setup."
            )
        if watchers := ", ".join(launch_line.watchers_in(self.launcher)):
            reading.remark(f"{self.origin}: trials and runs do not go through {watchers}.")

    def _read_rendezvous(self, reading: Reading) -> None:
        """Record this node's place. If it has one, the sizes that the line leaves to variables are taken from those."""
        rendezvous = self.rendezvous
        reading.imported.rendezvous = rendezvous
        if rendezvous.rank is not None or rendezvous.has_endpoint:
            reading.assume("cluster.nodes", rendezvous.nodes)
            reading.assume("cluster.devices_per_node", rendezvous.devices_per_node)

    def _report_unread_flags(self, reading: Reading) -> None:
        """Warn of each set of flags that could not be worked out, and record that it may change what is learned."""
        for flags, cause in self.unread:
            reading.warn(
                f"{self.origin}: only a shell could work out {flags}, so those flags are left out: {cause}. {REMEDY}"
            )
            first_name = "".join(re.findall(r"\w+", flags)[:1])
            unhonoured = Unhonoured(
                key=f"flags_of_{first_name}",
                value=None,
                reason=f"only a shell could work them out: {cause}",
                changes_learning=True,
            )
            reading.imported.unhonoured.append(unhonoured)

    def text(self, secrets: Secrets | None = None) -> str:
        """Return the command as a script for bash, which takes these secrets from its environment."""
        return command_text(self, secrets or {})


def find_command(text: str, origin: str) -> Command:
    """Return the training command of a launch script, or refuse a script that has none."""
    script = read_script(text, origin, _is_wanted)
    command = _training_command(script)
    if command is None:
        refuse_tool_in(text.splitlines(), origin)
        message = (
            f"{origin} is no config that Shardsmith knows: not YAML, JSON or a hostfile, and no script in which a "
            "trainer's flags can be found."
        )
        looks_like_a_script = "$" in text or text.startswith("#!")
        raise InputError(f"{message} {REMEDY}" if looks_like_a_script else message)
    takes_its_place_from_outside = any(map(PLACE_VARIABLES.fullmatch, script.state.taken_as_unset))
    return for_any_node(command) if takes_its_place_from_outside else command


def command_of(words: list[str], origin: str, is_known: bool = False) -> Command:
    """Return the training command in words that a shell has already expanded, such as those after `--`.

    With `is_known`, the words are taken to start a trainer even if they have no typical flag.
    """
    env, words = _split_leading_settings(words)
    if not words:
        raise InputError("No command follows --. Put the launch line there, as in `-- torchrun pretrain_gpt.py ...`.")
    command = None
    if (text_index := inner_shell(words)) is not None:
        command = _training_command(read_inner_shell(words, text_index, origin, _is_wanted, {**os.environ, **env}))
    elif is_known or _is_wanted(words):
        command = _split_at_entry(words, env, origin)
    if command is None:
        refuse_tool_in([" ".join(words)], origin)
        raise InputError(
            f"{origin}, `{shlex.join(words)[:EXCERPT_LENGTH]}`, starts no trainer whose flags Shardsmith knows. If it "
            "runs a script of yours, put `shardsmith plan --` in front of the launch line inside that. To tune any "
            "other program, see backend.kind=command."
        )
    env |= {name: value for name, value in command.env.items() if os.environ.get(name) != value}
    python = launch_line.python_in(command.launcher, env)
    slurm = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")}
    command = command._replace(
        env=env,
        slurm=slurm,
        python=None if python == sys.executable else python,
        rendezvous=rendezvous_in_line(command.launcher, env),
    )
    return for_any_node(command)


def for_any_node(command: Command) -> Command:
    """Leave the node's rank and the first node's address to the shell that will start the command."""
    launcher, expressions = with_open_places(command.launcher, command.slurm, command.rendezvous.nodes)
    return command._replace(
        launcher=launcher,
        env={name: value for name, value in command.env.items() if not PLACE_VARIABLES.fullmatch(name)},
        unresolved=command.unresolved | expressions,
    )


# Choosing among a script's commands


def _score(words: list[str]) -> int:
    """Rate how much a command looks like the start of a trainer.

    Each flag that is typical of a trainer counts for more than a typical script's name does. 0 means no likeness.
    """
    score = _POINTS_PER_FLAG * sum(1 for word in words if _TRAINER_FLAG.match(word))
    starts_python = any(program(word).startswith(("python", "torchrun", "deepspeed")) for word in words)
    has_trainer_script = starts_python and any(map(_TRAINER_SCRIPT.fullmatch, words))
    has_torchtitan_script = any(program(word) == "run_train.sh" for word in words)  # which needs no flag
    if has_trainer_script or has_torchtitan_script:
        score += 1
    return score


def _is_wanted(words: list[str]) -> bool:
    """Return whether the words may be a trainer's command, or a bare list of flags."""
    return _score(words) > 0 or words[0].startswith("--")


def _candidates(commands: list[StartedCommand]) -> list[StartedCommand]:
    """Return the commands with the best score, and any that give a trainer's flag to the entry point of such a one."""
    scores = [_score(command.words) for command in commands]
    entries = [_entry_word(command.words) for command in commands]
    best_score = max(scores, default=0)
    best_entries = {entry for entry, score in zip(entries, scores, strict=True) if entry and score == best_score}
    return [
        command
        for command, score, entry in zip(commands, scores, entries, strict=True)
        if score == best_score or (score >= _POINTS_PER_FLAG and entry in best_entries)
    ]


def _training_command(script: Script) -> Command | None:
    """Return the script's training command, if it has one. Refuse a script that has several with different flags."""
    origin = script.state.origin
    commands = [_spelled_out(started, script) for started in _candidates(script.commands)]
    if not commands:
        return None
    num_different = len({tuple(respelled(command.flags)) for command in commands})
    if num_different > 1:
        raise InputError(f"{origin} holds {num_different} different training commands. Keep one. {REMEDY}")
    first = commands[0]
    if any(command.launcher != first.launcher for command in commands):
        warning = f"{origin} may start the trainer in several ways, and the first is taken. {REMEDY}"
        return first._replace(warnings=(*first.warnings, warning))
    return first


# Splitting a command's words


def _split_leading_settings(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that `NAME=value` and a plain `env` set in front of a command, and the remaining words."""
    env = {}
    start = 0
    for word, following in pairwise([*words, ""]):
        if setting := SETTING.fullmatch(word):
            env[setting["name"]] = setting["value"]
        elif program(word) != "env" or following.startswith("-"):
            break
        start += 1
    return env, words[start:]


def _is_script_or_module(words: list[str], index: int) -> bool:
    """Return whether the word at `index` is a Python script, or a module after `-m` that is not a launcher's."""
    word = words[index]
    if word.endswith(".py") and not word.startswith("-"):
        return True
    follows_module_option = index > 0 and words[index - 1] in ("-m", "--module")
    return follows_module_option and bool(re.fullmatch(r"[\w.]+", word)) and not _NO_ENTRY_MODULE.match(word)


def _entry_index(words: list[str]) -> int | None:
    """Find the entry point, among the words before the trainer's flags.

    It is the first Python script or module. Failing that, it is the last word that is no option or option's value.
    """
    flags_start = next((index for index, word in enumerate(words) if _TRAINER_FLAG.match(word)), len(words))
    for index in range(flags_start):
        if _is_script_or_module(words, index):
            return index
    if words[0].startswith("--"):
        return None
    for index in reversed(range(flags_start)):
        is_value = index > 0 and _may_take_value(words[index - 1])
        if not words[index].startswith("-") and not is_value:
            return index
    return None


def _entry_word(words: list[str]) -> str | None:
    index = _entry_index(words)
    return None if index is None else words[index]


def _may_take_value(word: str) -> bool:
    """Return whether a word is an option whose value may be the next word."""
    return word.startswith("-") and "=" not in word


def _split_at_entry(words: list[str], env: dict[str, str], origin: str) -> Command:
    """Split words into launcher, entry point and flags. A `shardsmith ... --` among them is dropped."""
    programs = [program(word) for word in words]
    if "--" in words and "shardsmith" in programs:
        words = [*words[: programs.index("shardsmith")], *words[words.index("--") + 1 :]]
    entry = _entry_index(words)
    if entry is None:
        launcher = []
        entrypoint = None
        flags = list(words)
    else:
        launcher = words[:entry]
        entrypoint = words[entry]
        flags = words[entry + 1 :]
    return Command(
        origin=origin,
        launcher=launcher,
        entrypoint=entrypoint,
        flags=flags,
        env=env | launch_line.settings_in(launcher),
        unresolved=set(),
        files={},
        unread=[],
    )


# From a script's words, which hold the markers of unknowns, to a Command


class _SortedFlags(NamedTuple):
    """A command's flags, sorted by how much of each could be worked out."""

    words: list[str]  # of the flags whose names are known
    unread: dict[str, str]  # by the shell text of an unknown set of flags: its cause
    causes: dict[str, str]  # by flag: why its value is unknown


def _stands_for_flags(word: str, last_flag: list[str], state: ShellState) -> bool:
    """Guess whether a word's unknowns hide flags, and not just a value. `last_flag` comes with its values so far.

    In `--lr $LR`, an unknown `$LR` is taken for a value. In `--lr 1e-4 $MORE`, the flag has its value already, so
    `$MORE` is taken for further flags.
    """
    unknowns = state.unknowns_in(word)
    if not unknowns:
        return False
    is_name_unknown = re.match(r"--[\w-]*$", UNKNOWN.split(word)[0])
    if is_name_unknown or any(unknown.holds_flags for unknown in unknowns):
        return True
    if not UNKNOWN.fullmatch(word):
        return False
    if not last_flag:
        return True
    has_a_value = len(last_flag) > 1 or "=" in last_flag[0]
    if has_a_value and not _FLAG_WITH_SEVERAL_VALUES.match(last_flag[0]):
        return True
    expression = unknowns[0].text
    return expression.startswith("${") and bool(_VARIABLE_OF_FLAGS.search(expression))


def _sort_flags(command: Command, state: ShellState) -> _SortedFlags:
    """Separate the command's usable flags from the unknowns that may hide whole flags."""
    flags = _SortedFlags(words=[], unread={}, causes={})
    last_flag: list[str] = []
    for word in command.flags:
        unknowns = state.unknowns_in(word)
        if _stands_for_flags(word, last_flag, state):
            flags.unread[state.spell_out(word)[:_UNREAD_EXCERPT_LENGTH]] = unknowns[0].cause
            continue
        if word.startswith("--"):
            last_flag = []
        last_flag.append(word)
        flags.words.append(word)
        if causes := [unknown.cause for unknown in unknowns if unknown.cause]:
            flags.causes[state.spell_out(last_flag[0].partition("=")[0])] = causes[0]
    for unknown in state.unknowns_in(command.entrypoint or ""):
        if unknown.holds_flags:
            flags.unread[unknown.text] = unknown.cause
    return flags


def _launcher_causes(launcher: list[str], state: ShellState) -> dict[str, str]:
    """Return why each of the launcher's words is unknown, for those that are wholly so and are no option's value."""
    causes = {}
    for previous, word in pairwise(["", *launcher]):
        is_value = _may_take_value(previous) and not state.has_flags(word)
        if UNKNOWN.fullmatch(word) and not is_value:
            causes[f"the launcher's {state.spell_out(word)[:EXCERPT_LENGTH]}"] = state.unknowns_in(word)[0].cause
    return causes


def _warnings(script: Script, causes: Mapping[str, str]) -> tuple[str, ...]:
    """Return the first few of the script's warnings, after one that names the values which were left to a shell."""
    warnings = list(dict.fromkeys(script.warnings))[:_MAX_NAMED]
    if causes:
        named = some_of([f"{flag} ({cause})" for flag, cause in causes.items()], _MAX_NAMED)
        warnings.insert(0, f"{script.state.origin}: only a shell could work out the value of {named}. {REMEDY}")
    return tuple(warnings)


def _remarks(state: ShellState) -> tuple[str, ...]:
    """Return a remark that names the variables which the script's caller might set, and which were taken as unset."""
    if not state.taken_as_unset:
        return ()
    unset = some_of([f"${name}" for name in state.taken_as_unset], _MAX_NAMED)
    return (f"{state.origin} is read with nothing given for {unset}.",)


def _env_to_keep(env: Mapping[str, str], words: list[str]) -> dict[str, str]:
    """Drop the variables that are unknown, and those exported only to carry flags of the line into another shell."""
    on_the_line = set(words)
    kept = {}
    for name, value in env.items():
        flags = [word for word in value.split() if word.startswith("--")]
        only_carries_flags = flags and on_the_line.issuperset(flags)
        if not UNKNOWN.search(value) and not only_carries_flags:
            kept[name] = value
    return kept


def _secrets_in_use(started: StartedCommand, words: list[str]) -> dict[str, str]:
    """Return the secrets in the script's variables that reach the command's words or environment, with their names."""
    texts = [*words, *started.env.values()]
    return {
        secret: name
        for secret, name in secret_variables(started.variables).items()
        if not UNKNOWN.search(secret) and any(secret in text for text in texts)
    }


def _spelled_out(started: StartedCommand, script: Script) -> Command:
    """Turn one of a script's commands into a Command, with shell text in place of each unknown's marker."""
    state = script.state

    def spell_out_all(words: list[str]) -> list[str]:
        return [state.spell_out(word) for word in words]

    env, words = _split_leading_settings(started.words)
    command = _split_at_entry(words or started.words, started.env | env, state.origin)
    flags = _sort_flags(command, state)
    causes = flags.causes | _launcher_causes(command.launcher, state)
    folder_words = [word for change in started.folder_changes for word in change.words]
    return command._replace(
        launcher=spell_out_all(command.launcher),
        entrypoint=None if command.entrypoint is None else state.spell_out(command.entrypoint),
        flags=spell_out_all(flags.words),
        env=_env_to_keep(command.env, words),
        unresolved={unknown.text for unknown in state.unknowns_in("".join([*words, *folder_words]))},
        sbatch_lines=tuple(script.sbatch_lines),
        folder_changes=tuple(change._replace(words=spell_out_all(change.words)) for change in started.folder_changes),
        secrets=_secrets_in_use(started, words),
        files={state.spell_out(name): state.spell_out(text) for name, text in script.files.items()},
        unread=list(flags.unread.items()),
        causes=causes,
        slurm=script.slurm,
        warnings=_warnings(script, causes),
        remarks=_remarks(state),
    )


def _folder_reached(current: Path | None, arguments: list[str]) -> Path | None:
    """Return where a `cd` with these arguments leads. None stands for a folder that only a shell could tell."""
    target = next((word for word in arguments if not word.startswith("-")), None)
    if target is None or "$" in target or "`" in target:
        return None
    path = Path(target).expanduser()
    if path.is_absolute():
        return path
    return None if current is None else current / path


def _folder_after(changes: Sequence[FolderChange]) -> str | None:
    """Follow a script's changes of folder from where it is started. Return None where only a shell could."""
    stack: list[Path | None] = [Path()]  # as `pushd` keeps it
    for change in changes:
        name, *arguments = change.words or [""]
        if name == "popd":
            if len(stack) > 1:
                stack.pop()
        elif name == "pushd":
            stack.append(_folder_reached(stack[-1], arguments))
        else:
            stack[-1] = _folder_reached(stack[-1], arguments)
    return None if stack[-1] is None else str(stack[-1])

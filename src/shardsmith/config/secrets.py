"""Credentials in a config's commands and environment, and keeping them out of whatever is written down.

A command here is any setting with the effect `COMMAND`, such as `cluster.setup` or `backend.args`. A secret is typed
if it stands in such a text itself, and referred to if the text takes it from `${oc.env:NAME}`. There are three steps:

1. Find the secrets, by their names or their looks, and give each a variable's name. `all_secrets` gathers them all.
2. Mark them. In a marked text, that name between two `MARK`s stands where the value stood.
3. Write the marks out: as `${oc.env:NAME}` in a config (`as_reference`), or as a shell's variable (`as_word`,
   `as_line`, `as_shell`).

`without_secrets` does all three for a config that is to be stored. The `redact` functions need no marks: they replace
a secret by `$NAME` directly.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.effects import COMMAND, keys_with
from shardsmith.config.run import RunSettings
from shardsmith.config.tuning import BackendSettings
from shardsmith.config.values import escape_references, flatten
from shardsmith.errors import InputError

if TYPE_CHECKING:
    from shardsmith.config.settings import AnyConfig

# What these take from the environment is stored as the reference, and no logger is sent them.
COMMAND_KEYS = {
    "backend": keys_with(COMMAND, BackendSettings),
    "cluster": keys_with(COMMAND, ClusterSettings),
    "run": keys_with(COMMAND, RunSettings),
}
# Around a variable's name, where its value stood. No environment or command can hold this character.
MARK = "\0"
References = dict[tuple[str, str], str]  # (dotted key, text): that text with marks
Secrets = Mapping[str, str]  # each secret text: the name of the variable that stands for it

_SECRET_NAME = re.compile(
    r"""((?<![A-Z])|API|ACCESS|PRIVATE)KEY(?![A-Z]) | TOKEN(?!IZ|S) | SECRET | PASS(WORD|WD|PHRASE) | (?<![A-Z])PASS$
    | _PWD | CREDENTIAL | (?<![A-Z])O?AUTH(?!OR(?!IZ)) | COOKIE | WEBHOOK""",
    re.IGNORECASE | re.VERBOSE,
)
# Names such as TOKEN_FILE or MAX_TOKEN, which mention a secret's word and hold none.
_NAME_ABOUT_A_SECRET = re.compile(
    r"_(FILE|PATH|DIR|SOCK|LEN|LENGTH|SIZE|LIMIT|COUNT|BUDGET|TYPE|METHOD|MODE)$|(^|_)(MAX|NUM|[BE]OS|EOD|PAD)_TOKEN",
    re.IGNORECASE,
)
_REVISION = re.compile("COMMIT|SHA|HASH|REV", re.IGNORECASE)
# A URL's `user:password`, or a token with a known prefix.
_SECRET_VALUE = re.compile(r"(?<=://)[^\s/:@$\0]+:[^\s/@$\0]+(?=@)|\b(?:hf_|sk-|ghp_|xox[bp]-)[\w-]{16,}")
_LONG_HEX = re.compile(r"(?<![\w/])[0-9a-f]{40}(?![\w/])")  # wandb's keys, and git's commits
_ASSIGNMENT = re.compile(r"""\b(\w+)=("[^"$\0]+"|'[^'\0]+'|[^\s;&|"'$\0]+)""")
_LOGIN = re.compile(rf"\blogin\b[^\n;&|]*?({_LONG_HEX.pattern})")
_SHORTEST = 4  # a shorter value is a switch, and would match all over a log
_SHORTEST_INSIDE = 8  # a shorter secret may be part of another word by chance, so only a whole word counts
# Flags such as `--text-key content` and `--mask-token <mask>` name a field or a piece of text.
_FIELD_OR_PIECE = re.compile(r"[a-z_]+|[\d.]+|[<\[].*[>\]]")


class Reference(str):
    """Text whose `${...}` are meant as references."""


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NAME_ABOUT_A_SECRET.search(name)


def is_secret(name: str, value: Any) -> bool:
    """Tell whether a variable holds a secret, by its name or by the look of its value."""
    text = str(value)
    if len(text) < _SHORTEST or text.lower() in ("true", "false"):
        return False
    if _SECRET_VALUE.search(text):
        return True
    if _LONG_HEX.search(text) and not _REVISION.search(name):
        return True
    return _is_secret_name(name)


def _longest_first(secrets: dict[str, str]) -> dict[str, str]:
    """Order secrets so that one that contains another is replaced before it."""
    return dict(sorted(secrets.items(), key=lambda item: -len(item[0])))


def _secrets_in(shell: str) -> dict[str, str]:
    """Find the secrets in shell text: tokens, the keys of logins, and the values of secret variables."""
    secrets = dict.fromkeys([*_SECRET_VALUE.findall(shell), *_LOGIN.findall(shell)], "SECRET")
    for name, quoted in _ASSIGNMENT.findall(shell):
        value = quoted.strip("'\"")
        if is_secret(name, value):
            secrets[value] = name
    return secrets


def _variables(marked: str) -> list[str]:
    """List the names of the variables in a marked text, without their defaults."""
    return [mark.partition(",")[0] for mark in marked.split(MARK)[1::2]]


def find_secrets(env: Mapping[str, Any], setup: str | None, references: References | None = None) -> dict[str, str]:
    """Find the secrets in a trainer's environment, its setup, and the variables that a config refers to.

    Each secret text, the longest first, maps to the name of the variable that stands for it.
    """
    referred = {name: os.environ.get(name, "") for text in (references or {}).values() for name in _variables(text)}
    secrets = _secrets_in(setup or "")
    for name, value in [*referred.items(), *env.items()]:
        if is_secret(name, value):
            secrets[str(value)] = name
    return _longest_first(secrets)


def variable_for(key: str) -> str:
    """Return the variable that stands for a flag or a dotted key, such as HF_TOKEN for `--hf-token`."""
    return re.sub(r"\W+", "_", key).strip("_").upper()


def _has_secret_ending(name: str) -> bool:
    """Tell whether a name ends in a word such as KEY, TOKEN or PASSWORD."""
    return any(match.end() == len(name) for match in _SECRET_NAME.finditer(name))


def is_secret_setting(key: str, value: Any) -> bool:
    """Tell by its name whether a flag or a trainer's setting holds a secret.

    The name must end in what marks a variable as secret, since `--moe-token-drop-policy` holds none.
    """
    name = variable_for(key)
    if not isinstance(value, str) or "$" in value or MARK in value or not is_secret(name, value):
        return False
    if not _has_secret_ending(name):
        return False
    return not (name.endswith(("KEY", "TOKEN")) and _FIELD_OR_PIECE.fullmatch(value))


def _tokens_in(text: str) -> Iterator[str]:
    """Find tokens and URLs' passwords by their look. Names such as `ckpt/hf_llama3_8b_converted` only resemble one."""
    for match in _SECRET_VALUE.finditer(text):
        token = match[0]
        before = text[: match.start()]
        is_in_path = before.endswith("/") and not before.endswith("://")
        is_a_name = token.startswith("hf_") and bool(re.search("[_-]", token.removeprefix("hf_")))
        if not is_in_path and not is_a_name:
            yield token


def _flag_and_value(before: str, word: str) -> tuple[str, str]:
    """Split a word of a command into its flag and its value. The flag may be the word before, or empty."""
    follows_flag = before.startswith("-") and "=" not in before
    if follows_flag and not word.startswith("-"):
        return before, word
    flag, equals, value = word.partition("=")
    return (flag, value) if equals else ("", word)


def secrets_in_words(words: Sequence[str]) -> dict[str, str]:
    """Find the secrets that are typed into a command's words, each named after its flag or its variable."""
    secrets: dict[str, str] = {}
    for before, word in zip(["", *words], words, strict=False):
        flag, value = _flag_and_value(before, word)
        secrets |= dict.fromkeys(_tokens_in(value), variable_for(flag) or "SECRET")
        for name, assigned in re.findall(r"(?:^|,)([A-Z_][A-Z\d_]*)=([^,$]+)", value):  # as after `-e` or `--export`
            if is_secret_setting(name, assigned):
                secrets[assigned] = name
        if is_secret_setting(flag, value):
            secrets[value] = variable_for(flag)
    return secrets


def secret_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Find the secrets among a shell's variables. PWD or PATH may hold a folder whose name only resembles a token."""
    secrets: dict[str, str] = {}
    for name, value in sorted(variables.items()):
        if not is_secret(name, value):
            continue
        is_a_setting = value.startswith("-") or _FIELD_OR_PIECE.fullmatch(value)
        if is_a_setting and not _has_secret_ending(name):  # as in TOKEN_DISPATCHER=alltoall
            continue
        if _is_secret_name(name) or _LONG_HEX.fullmatch(value) or any(_tokens_in(value)):
            secrets[value] = name
    return secrets


def _mark_matches(pattern: str, text: str, secrets: Secrets) -> str:
    """Replace each match of a pattern, which must be one of the secrets, by a mark with its variable's name."""
    return re.sub(pattern, lambda match: f"{MARK}{secrets[match[0]]}{MARK}", text)


def with_marks(text: str, secrets: Secrets) -> str:
    """Put a mark where a secret stands. A short number that equals one, as a port or a seed may, stays."""
    patterns = []
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_INSIDE:
            patterns.append(re.escape(secret))
        elif not secret.isdecimal():
            patterns.append(rf"""(?<![^\s='"]){re.escape(secret)}(?![^\s'";,])""")
    if not patterns:
        return text
    pieces = text.split(MARK)
    pieces[::2] = [_mark_matches("|".join(patterns), piece, secrets) for piece in pieces[::2]]  # those between marks
    return MARK.join(pieces)


def words_with_marks(words: Sequence[str], secrets: Secrets) -> list[str]:
    """Put a mark where a secret stands in a command's words. After a flag such as `--password`, a number is one too."""
    result = []
    for before, word in zip(["", *words], words, strict=False):
        flag, equals, value = word.partition("=")
        if word in secrets and is_secret_setting(before, word):
            result.append(f"{MARK}{secrets[word]}{MARK}")
        elif value in secrets and is_secret_setting(flag, value):
            result.append(f"{flag}{equals}{MARK}{secrets[value]}{MARK}")
        else:
            result.append(with_marks(word, secrets))
    return result


def _as_words(value: Any) -> list[str]:
    """Return a list of words that a config may also give as one line."""
    if isinstance(value, str):
        return [word.strip("'\"") for word in value.split()]
    return [str(word) for word in value] if isinstance(value, list) else []


def _secrets_in_arguments(commands: Mapping[str, Any]) -> dict[str, str]:
    """Find the secrets that are typed into a config's lists of arguments, and into a trainer's own settings."""
    flat = flatten(commands)
    secrets: dict[str, str] = {}
    for key in ("backend.args", "cluster.ssh_options", "cluster.slurm.options"):
        secrets |= secrets_in_words(_as_words(flat.get(key)))
    for key, value in flat.items():
        if key.startswith(("backend.settings.", "backend.options.")) and isinstance(value, str):
            trainers_key = key.split(".", 2)[2]
            secrets |= secrets_in_words([f"{trainers_key}={value}"])
    return secrets


def all_secrets(values: Mapping[str, Any], references: References, of_script: Secrets | None = None) -> dict[str, str]:
    """Gather the secrets of a config's plain values, of its launch script and of our environment, the longest first."""
    commands = {name: values[name] for name in COMMAND_KEYS if isinstance(values.get(name), dict)}
    backend = commands.get("backend", {})
    secrets = dict(of_script or {})
    secrets |= typed_secrets(values)
    secrets |= find_secrets(backend.get("env") or {}, backend.get("setup"), references)
    for secret, name in secret_variables(os.environ).items():
        if len(secret) >= _SHORTEST_INSIDE or re.search(rf"\b{re.escape(secret)}\b", str(commands)):
            secrets[secret] = name
    for secret, name in _secrets_in_arguments(commands).items():
        if secret not in secrets:
            is_taken = name in secrets.values() or os.environ.get(name, secret) != secret
            secrets[secret] = f"{name}_{len(secrets)}" if is_taken else name
    return _longest_first(secrets)


def secrets_of(config: "AnyConfig") -> dict[str, str]:
    """Gather every secret that must stay out of what is written for a config, the longest first."""
    values = config.model_dump(mode="json", include=set(COMMAND_KEYS))
    return all_secrets(values, config._references, config._imported.secrets if config._imported else None)


def secret_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the keys of a trainer's own file that hold a secret, such as `comet.api_key`, with their values."""
    return {key: value for key, value in flatten(settings).items() if is_secret_setting(key, value)}


def refuse_secrets_in(text: str, secrets: Secrets, what: str) -> None:
    """Refuse a text that still holds a secret, where nothing can refer to the environment in its place."""
    for secret, name in secrets.items():
        if len(secret) >= _SHORTEST_INSIDE and secret in text:
            raise InputError(
                f"{what} would hold the secret {name}, in a place that cannot refer to a variable. "
                "Take it out of there, and let the trainer read it from its environment."
            )


def sbatch_option(option: str, secrets: Secrets) -> str:
    """Leave the secret values out of an `--export` option. sbatch then takes those variables from its environment."""
    for secret in secrets:
        option = re.sub(rf"(?<=[\s=,])([A-Z_][A-Z\d_]*)={re.escape(secret)}(?![^\s,'\"])", r"\1", option)
    return option


def redact_output(line: str, secrets: Secrets) -> str:
    """Hide the known secrets in a program's output, and any other token that it prints."""
    line = redact(line, secrets)
    return redact(line, dict.fromkeys(_tokens_in(line), "SECRET"))


def redact(text: str, secrets: Mapping[str, str]) -> str:
    """Replace each secret in a text by `$NAME`, turning single quotes around it into double ones."""
    for value, name in secrets.items():
        text = text.replace(f"'{value}'", f'"${name}"').replace(value, f"${name}")
    return text


def _outside_harmless_assignments(shell: str, change: Callable[[str], str]) -> str:
    """Apply `change` to shell text, except to assignments that are not secret.

    So a variable that merely shares a secret's value keeps it.
    """
    pieces = []
    start = 0
    for assignment in _ASSIGNMENT.finditer(shell):
        name, quoted = assignment.groups()
        if not is_secret(name, quoted.strip("'\"")):
            pieces += [change(shell[start : assignment.start()]), assignment[0]]
            start = assignment.end()
    pieces.append(change(shell[start:]))
    return "".join(pieces)


def redact_shell(shell: str, env: Mapping[str, Any]) -> str:
    """Replace the secrets of a shell text, and those of its environment `env`, by `$NAME` in that text."""
    return _outside_harmless_assignments(shell, lambda part: redact(part, find_secrets(env, shell)))


def typed_secrets(values: Mapping[str, Any]) -> dict[str, str]:
    """Find the secrets typed into `cluster.setup` and `run.on_event`, and give each a distinct name."""
    setup = (values.get("cluster") or {}).get("setup") or []
    on_event = (values.get("run") or {}).get("on_event") or ""
    lines = [setup, on_event] if isinstance(setup, str) else [*setup, on_event]
    named: dict[str, str] = {}
    for value, name in _secrets_in("\n".join(map(str, lines))).items():
        named[value] = f"{name}_{len(named)}" if name in named.values() else name
    return named


def marked(key: str, line: str, references: References, typed: Mapping[str, str]) -> str:
    """Put marks in a line of `cluster.setup` or `run.on_event`, for all that must come from the environment.

    `key` says which of the two it is, and `typed` is the result of `typed_secrets`.
    """

    def mark(part: str) -> str:
        pattern = "|".join(map(re.escape, sorted(typed, key=len, reverse=True)))
        return _mark_matches(pattern, part, typed) if typed else part

    return _outside_harmless_assignments(references.get((key, line), line), mark)


def as_line(words: Sequence[str]) -> str:
    """Join words for a shell, which takes what is marked from its environment."""
    return " ".join(as_word(word) if MARK in word else shlex.quote(word) for word in words)


def as_word(text: str) -> str:
    """Quote marked text as one word for a shell, which fails if a marked variable is not set."""
    word = ""
    for index, piece in enumerate(text.split(MARK)):
        if not piece:
            continue
        is_mark = index % 2 == 1
        if is_mark:
            name = piece.partition(",")[0]
            word += f'"${{{name}?}}"'
        else:
            word += shlex.quote(piece)
    return word


def as_shell(text: str) -> str:
    """Turn marked shell text into a command that does what it would with the values in place, inside any quotes."""
    return f"eval {as_word(text)}" if MARK in text else text


def as_reference(text: str) -> str:
    """Turn each mark in a text into a config's `${oc.env:NAME}`."""
    if MARK not in text:
        return text
    pieces = text.split(MARK)
    pieces[::2] = [escape_references(plain) for plain in pieces[::2]]
    pieces[1::2] = [f"${{oc.env:{mark}}}" for mark in pieces[1::2]]
    return Reference("".join(pieces))


def map_commands(values: dict[str, Any], change: Callable[[str, str], Any]) -> dict[str, Any]:
    """Replace each text under `COMMAND_KEYS` by `change(dotted key, text)`. A list's items share its key."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [visit(key, item) for item in value]
        return change(key, value) if isinstance(value, str) else value

    changed = dict(values)
    for name, keys in COMMAND_KEYS.items():
        section = values.get(name)
        if isinstance(section, dict):
            changed[name] = section | {key: visit(f"{name}.{key}", section[key]) for key in keys if key in section}
    return changed


def without_secrets(values: dict[str, Any], references: References, of_script: Secrets | None = None) -> dict[str, Any]:
    """Return a config's plain values with a reference to the environment in the place of each secret.

    A trainer inherits the environment, so a secret variable of `backend.env` is simply left out.
    """
    backend = values.get("backend") or {}
    env = backend.get("env") or {}
    typed = typed_secrets(values)
    secrets = all_secrets(values, references, of_script)

    def stored(key: str, text: str) -> str:
        if key in ("cluster.setup", "run.on_event"):
            text = marked(key, text, references, typed)
        else:
            text = references.get((key, text), text)
        if key == "backend.setup":
            text = redact_shell(text, env)
        if key.startswith("backend.env.") and MARK not in text and is_secret(key.removeprefix("backend.env."), text):
            return text  # it is left out below
        return as_reference(with_marks(text, secrets))

    if isinstance(args := backend.get("args"), list):
        words = [references.get(("backend.args", str(word)), str(word)) for word in args]
        values = values | {"backend": backend | {"args": words_with_marks(words, secrets)}}
    values = map_commands(values, stored)
    if env:
        stored_env = values["backend"]["env"].items()
        values["backend"]["env"] = {
            name: text for name, text in stored_env if isinstance(text, Reference) or not is_secret(name, text)
        }
    return values


def without_commands(values: dict[str, Any]) -> dict[str, Any]:
    """Return a config's plain values without any of `COMMAND_KEYS`."""
    stripped = dict(values)
    for name, keys in COMMAND_KEYS.items():
        if name in values:
            stripped[name] = {key: value for key, value in values[name].items() if key not in keys}
    return stripped

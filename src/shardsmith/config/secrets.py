"""Credentials in a config's commands and environment, and keeping them out of whatever is written down."""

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

_NAME = re.compile(
    r"""((?<![A-Z])|API|ACCESS|PRIVATE)KEY(?![A-Z]) | TOKEN(?!IZ|S) | SECRET | PASS(WORD|WD|PHRASE) | (?<![A-Z])PASS$
    | _PWD | CREDENTIAL | (?<![A-Z])O?AUTH(?!OR(?!IZ)) | COOKIE | WEBHOOK""",
    re.IGNORECASE | re.VERBOSE,
)
_ONLY_ABOUT_ONE = re.compile(
    r"_(FILE|PATH|DIR|SOCK|LEN|LENGTH|SIZE|LIMIT|COUNT|BUDGET|TYPE|METHOD|MODE)$|(^|_)(MAX|NUM|[BE]OS|EOD|PAD)_TOKEN",
    re.IGNORECASE,
)
_REVISION = re.compile("COMMIT|SHA|HASH|REV", re.IGNORECASE)
_VALUE = re.compile(r"(?<=://)[^\s/:@$\0]+:[^\s/@$\0]+(?=@)|\b(?:hf_|sk-|ghp_|xox[bp]-)[\w-]{16,}")
_LONG_HEX = re.compile(r"(?<![\w/])[0-9a-f]{40}(?![\w/])")  # wandb's keys, and git's commits
_ASSIGNMENT = re.compile(r"""\b(\w+)=("[^"$\0]+"|'[^'\0]+'|[^\s;&|"'$\0]+)""")
_LOGIN = re.compile(rf"\blogin\b[^\n;&|]*?({_LONG_HEX.pattern})")
_SHORTEST = 4  # a shorter value is a switch, and would match all over a log
_SHORTEST_INSIDE = 8  # a shorter secret may be part of another word by chance, so only a whole word counts
# Flags such as `--text-key content` and `--mask-token <mask>` name a field or a piece of text.
_FIELD_OR_PIECE = re.compile(r"[a-z_]+|[\d.]+|[<\[].*[>\]]")


class Reference(str):
    """Text whose `${...}` are meant as references."""


def is_secret(name: str, value: Any) -> bool:
    if len(text := str(value)) < _SHORTEST or text.lower() in ("true", "false"):
        return False
    looks_like_one = _VALUE.search(text) or (_LONG_HEX.search(text) and not _REVISION.search(name))
    return bool(looks_like_one or (_NAME.search(name) and not _ONLY_ABOUT_ONE.search(name)))


def _secrets_in(shell: str) -> dict[str, str]:
    found = dict.fromkeys([*_VALUE.findall(shell), *_LOGIN.findall(shell)], "SECRET")
    assigned = ((name, value.strip("'\"")) for name, value in _ASSIGNMENT.findall(shell))
    return found | {value: name for name, value in assigned if is_secret(name, value)}


def _variables(marked: str) -> list[str]:
    return [one.partition(",")[0] for one in marked.split(MARK)[1::2]]


def find_secrets(env: Mapping[str, Any], setup: str | None, references: References | None = None) -> dict[str, str]:
    """Each secret text, the longest first, with the name of the variable that stands for it."""
    referred = {name: os.environ.get(name, "") for text in (references or {}).values() for name in _variables(text)}
    found = _secrets_in(setup or "")
    found |= {str(value): name for name, value in [*referred.items(), *env.items()] if is_secret(name, value)}
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


def variable_for(key: str) -> str:
    """Return the variable that stands for a flag or a dotted key, such as HF_TOKEN for `--hf-token`."""
    return re.sub(r"\W+", "_", key).strip("_").upper()


def _ends_as_a_secrets(name: str) -> bool:
    return any(found.end() == len(name) for found in _NAME.finditer(name))


def is_secret_setting(key: str, value: Any) -> bool:
    """Tell by its name whether a flag or a trainer's setting holds a secret.

    The name must end in what marks a variable as secret, since `--moe-token-drop-policy` holds none.
    """
    name = variable_for(key)
    if not isinstance(value, str) or "$" in value or MARK in value or not is_secret(name, value):
        return False
    if not _ends_as_a_secrets(name):
        return False
    return not (name.endswith(("KEY", "TOKEN")) and _FIELD_OR_PIECE.fullmatch(value))


def _tokens_in(text: str) -> Iterator[str]:
    """Find tokens and URLs' passwords by their look. Names such as `ckpt/hf_llama3_8b_converted` only resemble one."""
    for found in _VALUE.finditer(text):
        before = text[: found.start()]
        is_in_path = before.endswith("/") and not before.endswith("://")
        is_a_name = found[0].startswith("hf_") and bool(re.search("[_-]", found[0].removeprefix("hf_")))
        if not is_in_path and not is_a_name:
            yield found[0]


def secrets_in_words(words: Sequence[str]) -> dict[str, str]:
    """Find the secrets that are typed into a command's words, each named after its flag or its variable."""
    found: dict[str, str] = {}
    for before, word in zip(["", *words], words, strict=False):
        flag, value = before, word
        if word.startswith("-") or not before.startswith("-") or "=" in before:
            flag, _, value = word.partition("=") if "=" in word else ("", "", word)
        found |= dict.fromkeys(_tokens_in(value), variable_for(flag) or "SECRET")
        for name, assigned in re.findall(r"(?:^|,)([A-Z_][A-Z\d_]*)=([^,$]+)", value):  # as after `-e` or `--export`
            if is_secret_setting(name, assigned):
                found[assigned] = name
        if is_secret_setting(flag, value):
            found[value] = variable_for(flag)
    return found


def secret_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Find the secrets among a shell's variables. PWD or PATH may hold a folder whose name only resembles a token."""
    found: dict[str, str] = {}
    for name, value in sorted(variables.items()):
        if not is_secret(name, value):
            continue
        is_named_so = _NAME.search(name) and not _ONLY_ABOUT_ONE.search(name)
        is_a_setting = value.startswith("-") or _FIELD_OR_PIECE.fullmatch(value)
        if is_a_setting and not _ends_as_a_secrets(name):  # as in TOKEN_DISPATCHER=alltoall
            continue
        if is_named_so or _LONG_HEX.fullmatch(value) or any(_tokens_in(value)):
            found[value] = name
    return found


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
    pieces[::2] = [
        re.sub("|".join(patterns), lambda found: f"{MARK}{secrets[found[0]]}{MARK}", piece) for piece in pieces[::2]
    ]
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


def _as_words(given: Any) -> list[str]:
    """Return a list of words that a config may also give as one line."""
    if isinstance(given, str):
        return [word.strip("'\"") for word in given.split()]
    return [str(word) for word in given] if isinstance(given, list) else []


def all_secrets(values: Mapping[str, Any], references: References, of_script: Secrets | None = None) -> dict[str, str]:
    """Gather the secrets of a config's plain values, of its launch script and of our environment, the longest first."""
    commands = {name: values[name] for name in COMMAND_KEYS if isinstance(values.get(name), dict)}
    flat = flatten(commands)
    typed: dict[str, str] = {}
    for key in ("backend.args", "cluster.ssh_options", "cluster.slurm.options"):
        typed |= secrets_in_words(_as_words(flat.get(key)))
    for key, value in flat.items():
        if key.startswith(("backend.settings.", "backend.options.")) and isinstance(value, str):
            own_key = key.split(".", 2)[2]
            typed |= secrets_in_words([f"{own_key}={value}"])

    backend = commands.get("backend", {})
    found = dict(of_script or {})
    found |= typed_secrets(values)
    found |= find_secrets(backend.get("env") or {}, backend.get("setup"), references)
    for secret, name in secret_variables(os.environ).items():
        if len(secret) >= _SHORTEST_INSIDE or re.search(rf"\b{re.escape(secret)}\b", str(commands)):
            found[secret] = name
    for secret, name in typed.items():
        if secret not in found:
            is_taken = name in found.values() or os.environ.get(name, secret) != secret
            found[secret] = f"{name}_{len(found)}" if is_taken else name
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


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
    for value, name in secrets.items():
        text = text.replace(f"'{value}'", f'"${name}"').replace(value, f"${name}")
    return text


def _outside_harmless_assignments(shell: str, change: Callable[[str], str]) -> str:
    """A variable that merely shares a secret's value keeps it."""
    result, start = "", 0
    for found in _ASSIGNMENT.finditer(shell):
        if not is_secret(found[1], found[2].strip("'\"")):
            result, start = result + change(shell[start : found.start()]) + found[0], found.end()
    return result + change(shell[start:])


def redact_shell(shell: str, env: Mapping[str, Any]) -> str:
    return _outside_harmless_assignments(shell, lambda part: redact(part, find_secrets(env, shell)))


def typed_secrets(values: Mapping[str, Any]) -> dict[str, str]:
    """In the lines that Shardsmith itself runs, each with a name of its own."""
    setup = (values.get("cluster") or {}).get("setup") or []
    lines = [*([setup] if isinstance(setup, str) else setup), (values.get("run") or {}).get("on_event") or ""]
    named: dict[str, str] = {}
    for value, name in _secrets_in("\n".join(map(str, lines))).items():
        named[value] = f"{name}_{len(named)}" if name in named.values() else name
    return named


def marked(key: str, line: str, references: References, typed: Mapping[str, str]) -> str:
    """A line of `cluster.setup` or `run.on_event`, with a mark for all that must come from the environment."""

    def mark(part: str) -> str:
        pattern = "|".join(map(re.escape, sorted(typed, key=len, reverse=True)))
        return re.sub(pattern, lambda found: f"{MARK}{typed[found[0]]}{MARK}", part) if typed else part

    return _outside_harmless_assignments(references.get((key, line), line), mark)


def as_line(words: Sequence[str]) -> str:
    """Join words for a shell, which takes what is marked from its environment."""
    return " ".join(as_word(word) if MARK in word else shlex.quote(word) for word in words)


def as_word(text: str) -> str:
    """Marked text as one word of a shell's."""
    pieces = enumerate(text.split(MARK))
    return "".join(f'"${{{one.partition(",")[0]}?}}"' if at % 2 else shlex.quote(one) for at, one in pieces if one)


def as_shell(text: str) -> str:
    """Marked shell text that does what it would with the values in place, inside any quotes."""
    return f"eval {as_word(text)}" if MARK in text else text


def as_reference(text: str) -> str:
    pieces = enumerate(text.split(MARK))
    written = "".join(f"${{oc.env:{one}}}" if at % 2 else escape_references(one) for at, one in pieces)
    return Reference(written) if MARK in text else text


def map_commands(values: dict[str, Any], change: Callable[[str, str], Any]) -> dict[str, Any]:
    """`change` gets each text under `COMMAND_KEYS`, with its dotted key. The items of a list share the list's."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [visit(key, item) for item in value]
        return change(key, value) if isinstance(value, str) else value

    sections = {name: values[name] for name in COMMAND_KEYS if isinstance(values.get(name), dict)}
    return values | {
        name: section | {key: visit(f"{name}.{key}", section[key]) for key in COMMAND_KEYS[name] if key in section}
        for name, section in sections.items()
    }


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
        values["backend"]["env"] = {k: v for k, v in stored_env if isinstance(v, Reference) or not is_secret(k, v)}
    return values


def without_commands(values: dict[str, Any]) -> dict[str, Any]:
    return values | {
        name: {key: value for key, value in values[name].items() if key not in keys}
        for name, keys in COMMAND_KEYS.items()
        if name in values
    }

"""Credentials in a config's environment, and keeping them out of whatever is written down."""

import re
from collections.abc import Mapping
from typing import Any

_NAME = re.compile(
    r"KEY|TOKEN(?!IZ|S)|SECRET|PASS(WORD|WD|PHRASE|$)|_PWD|CREDENTIAL|AUTH|COOKIE|WEBHOOK", re.IGNORECASE
)
_VALUE = re.compile(
    r"(?<=://)[^\s/:@]+:[^\s/@]+(?=@)|\b(?:hf_|sk-|ghp_|xox[bp]-)[\w-]{16,}|(?<![\w/])[0-9a-f]{40}(?![\w/])"
)
_ASSIGNMENT = re.compile(r"""\b(\w+)=("[^"$]+"|'[^']+'|[^\s;&|"'$]+)""")
_SHORTEST = 4  # a shorter value is a switch, and would match all over a log


def is_secret(name: str, value: Any) -> bool:
    return len(str(value)) >= _SHORTEST and bool(_NAME.search(name) or _VALUE.search(str(value)))


def find_secrets(env: Mapping[str, Any], setup: str | None) -> dict[str, str]:
    """Each secret text, the longest first, with the name of the variable that stands for it."""
    assigned = [(name, value.strip("'\"")) for name, value in _ASSIGNMENT.findall(setup or "")]
    found = dict.fromkeys(_VALUE.findall(setup or ""), "SECRET")
    found |= {str(value): name for name, value in [*assigned, *env.items()] if is_secret(name, value)}
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


def redact(text: str, secrets: Mapping[str, str]) -> str:
    for value, name in secrets.items():
        text = text.replace(f"'{value}'", f'"${name}"').replace(value, f"${name}")
    return text


def without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Of a config's plain values. A trainer inherits the environment, so that is where they then come from."""
    if not (backend := values.get("backend")) or not (
        secrets := find_secrets(backend.get("env", {}), backend.get("setup"))
    ):
        return values
    env = {name: value for name, value in backend.get("env", {}).items() if str(value) not in secrets}
    setup = backend.get("setup") and redact(backend["setup"], secrets)
    return values | {"backend": backend | {"env": env, "setup": setup}}

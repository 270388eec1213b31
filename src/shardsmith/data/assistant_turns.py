"""Finds the assistant's turns in a rendered conversation, with a fixed number of renderings however long it is.

A *traced* template is a copy that also prints a *tracer* wherever a turn begins or ends. If the template has
`generation` marks, the tracers stand at those. Otherwise they stand in its loop over the messages, so a turn is what
the loop prints for one message, and the assistant's part of it begins after the template's generation prompt. Only the
whole conversation's text is used, so a template may print a turn differently once another follows it.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from shardsmith.data.chat_templates import render
from shardsmith.data.records import Message, RecordError

_TRACER = "9417305826180375264403"  # digits, which no filter of Jinja's changes. A role and a semicolon follow
_TRACERS = re.compile(rf"{_TRACER}(\w*);")
_END_OF_TURN = f'{{{{ "{_TRACER};" }}}}'
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_OTHERS_TEXT = "9520718364402817350661"  # stands for the content of every message that is not the assistant's
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # a tag, a word or a character
_SCOPES = ("for", "macro", "call", "filter", "set")


class Span(NamedTuple):
    """A range of characters."""

    start: int
    end: int


class _Turn(NamedTuple):
    role: str
    start: int
    end: int


class _Trace(NamedTuple):
    """A rendered conversation, and those of its turns that have any text."""

    text: str
    turns: list[_Turn]
    last_tracer: int  # its position in the text


def has_marks(source: str) -> bool:
    """Say whether a template marks the assistant's text itself."""
    return bool(_GENERATION_MARK.search(source))


def _statements(source: str) -> Iterator[tuple[str, list[str]]]:
    """Cut a template after each statement. Yield each piece with that statement's words, which the last piece lacks."""
    from jinja2 import Environment

    piece = ""
    words: list[str] = []
    for _, kind, value in Environment(trim_blocks=True, lstrip_blocks=True).lex(source):  # as transformers sets them
        if kind.endswith("_begin") and value.endswith("-"):
            piece += " "  # which is stripped again, and keeps a `{` of the text from joining the tag
        piece += value
        if kind == "block_begin":
            words = []
        elif kind in ("name", "operator"):
            words.append(value)
        elif kind == "block_end":
            yield piece, words
            piece = ""
    yield f"{piece}\n", []  # Jinja drops a last newline each time that it reads a template


@cache
def _traced(source: str) -> str:
    """Make the traced copy of a template."""
    if has_marks(source):
        tracers = {"generation": f'{{{{ "{_TRACER}assistant;" }}}}', "endgeneration": _END_OF_TURN}
        return "".join(piece + tracers.get("".join(words), "") for piece, words in _statements(source))

    pieces = []
    depth = 0  # of loops, and of blocks whose text is captured and not printed
    for piece, words in _statements(source):
        pieces.append(piece)
        keyword = words[0] if words else ""
        is_assignment = keyword == "set" and "=" in words
        if keyword in _SCOPES and not is_assignment:
            if keyword == "for" and depth == 0 and words[2] == "in":
                item = words[1]
                pieces.append(f'{{{{ "{_TRACER}" ~ {item}.role ~ ";" if {item} is mapping and {item}.role }}}}')
            depth += 1
        elif keyword.removeprefix("end") in _SCOPES and not is_assignment:
            depth -= 1
            if keyword == "endfor" and depth == 0:
                pieces.append(_END_OF_TURN)
    return "".join(pieces)


def _trace(source: str, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> _Trace:
    pieces = _TRACERS.split(render(_traced(source), messages, variables, prompts))  # with the roles at the odd places
    turns = []
    start = len(pieces[0])
    for role, text in zip(pieces[1::2], pieces[2::2], strict=True):
        if role and text.strip():
            turns.append(_Turn(role=role, start=start, end=start + len(text)))
        start += len(text)
    return _Trace(text="".join(pieces[::2]), turns=turns, last_tracer=start - len(pieces[-1]))


def _unsure(reason: str) -> RecordError:
    return RecordError(
        f"has turns of the assistant that cannot be found for sure, since the chat template {reason}. Give "
        "data.chat_template a copy with {% generation %} and {% endgeneration %} around each, or set data.loss_on=all."
    )


def count_turns(source: str, prompt: list[Message], variables: dict[str, Any]) -> int:
    """Count the spans that `assistant_spans` gives for the messages with which a conversation begins."""
    if has_marks(source):
        return len(_trace(source, prompt, variables, prompts=True).turns)
    return sum(message["role"] == "assistant" for message in prompt)


def assistant_spans(source: str, messages: list[Message], variables: dict[str, Any], text: str) -> list[Span]:
    """Return where the assistant's turns lie in `text`, which is what the template renders for these messages."""
    trace = _trace(source, messages, variables)
    if trace.text != text:
        raise _unsure("edits the text of its turns after it has joined them")
    if has_marks(source):
        return [Span(start=turn.start, end=turn.end) for turn in trace.turns]

    message_numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    turn_numbers = [number for number, turn in enumerate(trace.turns) if turn.role == "assistant"]
    if len(turn_numbers) != len(message_numbers):
        raise _unsure("does not print one turn for each of the assistant's messages")
    _check_turns_are_apart(source, messages, variables)

    prompts: dict[str, str] = {}  # by the role of the message before
    spans = []
    for message_number, turn_number in zip(message_numbers, turn_numbers, strict=True):
        role_before = messages[message_number - 1]["role"] if message_number else ""
        if role_before not in prompts:
            turn_before = trace.turns[max(turn_number - 1, 0)]
            text_before = text[turn_before.start : turn_before.end]
            prompts[role_before] = _generation_prompt(source, messages[:message_number], variables, text_before)
        turn = trace.turns[turn_number]
        header_length = _header_length(text[turn.start : turn.end], prompts[role_before])
        spans.append(Span(start=turn.start + header_length, end=turn.end))
    return spans


def _check_turns_are_apart(source: str, messages: list[Message], variables: dict[str, Any]) -> None:
    """Refuse a template that prints another's message, such as a tool's result, within a turn of the assistant."""
    replaced = []
    for message in messages:
        if message["role"] != "assistant":
            is_list = isinstance(message["content"], list)
            message = message | {"content": [{"type": "text", "text": _OTHERS_TEXT}] if is_list else _OTHERS_TEXT}
        replaced.append(message)
    trace = _trace(source, replaced, variables)
    if any(turn.role == "assistant" and _OTHERS_TEXT in trace.text[turn.start : turn.end] for turn in trace.turns):
        raise _unsure("prints other messages within them")


def _generation_prompt(source: str, earlier: list[Message], variables: dict[str, Any], last_turn: str) -> str:
    """Return the text by which the template asks for an answer to the earlier messages.

    `last_turn` is the text of the last of those in the whole conversation. It is needed for a template that prints the
    prompt inside its loop.
    """
    trace = _trace(source, earlier or [{"role": "user", "content": "?"}], variables, prompts=True)
    if not trace.turns:  # the earlier messages are all printed before the loop
        return trace.text[trace.last_tracer :]
    turn = trace.turns[-1]
    if trace.text.startswith(last_turn, turn.start):
        return trace.text[turn.start + len(last_turn) :]
    return trace.text[turn.end :]


def _header_length(turn: str, prompt: str) -> int:
    """Measure how much of the generation prompt a turn begins with.

    That may be only a part: a prompt can end in `<think>`, which a turn lacks once its thinking has been dropped.
    """
    length = 0
    for piece in _PIECE.findall(prompt):
        if not turn.startswith(piece, length):
            break
        length += len(piece)
    if prompt.strip() and not prompt[:length].strip():
        raise _unsure("does not begin them with its generation prompt")
    return length

"""Tells what a line of JSON or a row of a table holds, and checks those that hold a conversation.

A *record* is such a line or row, as a dictionary without its null values.
"""

import json
from typing import Any, Literal, NamedTuple

import numpy as np

Record = dict[str, Any]
Message = dict[str, Any]
Form = Literal["text", "ids", "messages", "completion"]

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
MASK_KEYS = ("labels", "completion_mask", "assistant_masks")
MESSAGE_KEYS = ("messages", "conversations")
CHAT_KEYS = (*MESSAGE_KEYS, "prompt", "completion", "tools", "chat_template_kwargs")
NEVER_LOSS_MASKS = (INPUT_IDS, ATTENTION_MASK, "special_tokens_mask")
ID_LIMIT = 2**31  # ids are stored as int32
MIXED_FILE = "A file is either all conversations or all plain text, so put the two in separate files."

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SWITCHES_OF_LOSS = ("weight", "train", "training")  # by which other tools take the loss from one message
_RESERVED_VARIABLES = {
    "add_generation_prompt",
    "bos_token",
    "chat_template",
    "continue_final_message",
    "conversations",
    "eos_token",
    "messages",
    "return_assistant_tokens_mask",
}


class RecordError(Exception):
    """A record cannot be trained on. The message follows the record's place, as in `chat.jsonl, line 3 has ...`."""


class Chat(NamedTuple):
    """Messages that a chat template renders."""

    messages: list[Message]
    variables: dict[str, Any]  # what else the template is given: `tools`, and the record's `chat_template_kwargs`
    prompt_messages: int | None = None  # for a prompt and a completion: how many of the messages are the prompt


class Completion(NamedTuple):
    """A prompt and its completion as plain strings, which get no template."""

    prompt: str
    completion: str


class MaskedIds(NamedTuple):
    """Token ids, and for each whether the loss counts predicting it."""

    ids: np.ndarray
    mask: np.ndarray


Conversation = Chat | Completion | MaskedIds


def without_nulls(values: dict[str, Any]) -> Record:
    """Drop the null values, which a table has wherever a row lacks a field that another row has."""
    return {key: value for key, value in values.items() if value is not None}


def form_of(record: Record, text_key: str) -> Form | None:
    """Say what a record holds, or None if it is nothing known. Whatever is under `text_key` comes first."""
    value = record.get(text_key)
    if isinstance(value, str):
        return "text"
    if isinstance(value, list):
        if text_key in ("prompt", "completion"):
            return "completion"
        has_messages = text_key in MESSAGE_KEYS or any(isinstance(item, dict) for item in value[:1])
        if has_messages:
            return "messages"
        return "ids" if all(isinstance(item, int) for item in value[:1]) else None
    if text_key == "text" and INPUT_IDS in record:
        return "ids"
    return chat_form_of(record)


def chat_form_of(record: Record) -> Form | None:
    """Say which kind of conversation a record has under the usual keys, if any."""
    if any(key in record for key in MESSAGE_KEYS):
        return "messages"
    if "prompt" in record and "completion" in record:
        return "completion"
    return None


def conversation_of(record: Record, text_key: str) -> Conversation:
    """Check a record of a file of conversations, and return its conversation."""
    form = form_of(record, text_key)
    if form == "ids":
        if not _mask_keys(record):
            raise RecordError(f"has ids with no mask, unlike other records. {MIXED_FILE}")
        return masked_ids_of(record, text_key)
    if form == "text":
        form = chat_form_of(record)
        if form is None:
            raise RecordError(f"is plain text, and the first record is a conversation. {MIXED_FILE}")
    if form is None:
        raise RecordError(f"has no conversation: it has the fields {list(record)[:10]}. Mend or drop it.")
    if form == "completion":
        return _completion_of(record)
    return Chat(messages=_messages_of(record, _message_key(record, text_key)), variables=_variables_of(record))


def _message_key(record: Record, text_key: str) -> str:
    """Name the field that holds a record's messages, and refuse a record that has two conversations."""
    if isinstance(record.get(text_key), list):
        return text_key
    keys = [key for key in MESSAGE_KEYS if key in record]
    if "prompt" in record and "completion" in record:
        keys.append("completion")
    if len(keys) > 1:
        raise RecordError(f"has both {keys[0]!r} and {keys[1]!r}. Choose one with data.text_key, or remove the other.")
    return keys[0]


def _completion_of(record: Record) -> Chat | Completion:
    prompt = record.get("prompt")
    completion = record.get("completion")
    if record.get("label") is False:
        raise RecordError("has `label: false`, which marks an answer to avoid. Drop such records, or use TRL's KTO.")
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(prompt=prompt, completion=completion)
    if not isinstance(prompt, list) or not isinstance(completion, list):
        raise RecordError("should have a prompt and a completion that are both strings, or both lists of messages.")
    messages = _messages_of(record, "prompt") + _messages_of(record, "completion")
    return Chat(messages=messages, variables=_variables_of(record), prompt_messages=len(prompt))


def _messages_of(record: Record, key: str) -> list[Message]:
    items = record[key]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise RecordError(f"should have a list of objects under {key!r}, each with a role and content.")
    return [_checked_message(without_nulls(item), f"message {number}") for number, item in enumerate(items, 1)]


def _checked_message(message: Message, name: str) -> Message:
    """Check a message, and return it with ShareGPT's `from` and `value` as a role and content."""
    if "from" in message:
        speaker = str(message.pop("from"))
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if "value" in message:
        message["content"] = message.pop("value")

    role = message.get("role")
    if role not in _ROLES:
        raise RecordError(f"has the role {role!r} in {name}. The roles are {', '.join(_ROLES)}.")
    content = message.get("content")
    if content is None:
        if role != "assistant" or not message.get("tool_calls"):
            raise RecordError(f"has no content in {name}, which only a call of a tool may lack. Mend or drop it.")
    elif role != "tool" and not _is_text(content):
        raise RecordError(f"has content that is not text in {name}. Mend or drop it.")
    for key in _SWITCHES_OF_LOSS:
        if role == "assistant" and message.get(key, 1) != 1:
            raise RecordError(
                f"has {key!r} in {name}, which Shardsmith does not apply. To learn only the last turns, write the "
                "conversation as a prompt and a completion."
            )
    return message


def _is_text(content: Any) -> bool:
    """Say whether content is a string, or a list of parts that are all text."""
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)


def with_parts_joined(message: Message) -> Message:
    """Return a message with its parts of text joined into one string. A tool's result of another form stays."""
    parts = message.get("content")
    if not isinstance(parts, list) or not _is_text(parts):
        return message
    if message["role"] == "tool" and not (parts and all(part.get("type") == "text" for part in parts)):
        return message
    return message | {"content": "".join(part["text"] for part in parts)}


def _variables_of(record: Record) -> dict[str, Any]:
    tools = _decoded(record, "tools") or None  # some templates announce tools for an empty list too
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RecordError("should have a list of JSON schemas under 'tools'.")
    variables = _decoded(record, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise RecordError("should have an object under 'chat_template_kwargs'.")
    variables = without_nulls(variables)
    if reserved := _RESERVED_VARIABLES.intersection(variables):
        raise RecordError(f"has {min(reserved)!r} in its chat_template_kwargs, which a record cannot set. Remove it.")
    return {"tools": tools} | variables


def _decoded(record: Record, key: str) -> Any:
    """Return a field's value, which may be written as a string of JSON."""
    value = record.get(key)
    if not value or not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise RecordError(f"has a string that is not JSON under {key!r}. Mend or drop it.") from None


def is_named_as_weights(key: str) -> bool:
    """Say whether a field's name suggests a weight for each token, where a 0 takes away that token's loss."""
    return key not in NEVER_LOSS_MASKS and any(word in key.lower() for word in ("mask", "weight"))


def _mask_keys(record: Record) -> list[str]:
    return [key for key in MASK_KEYS if isinstance(record.get(key), list)]


def masked_ids_of(record: Record, text_key: str) -> MaskedIds:
    """Return a record's ids without their padding. A token counts if none of the record's masks hides it."""
    ids_key = text_key if isinstance(record.get(text_key), list) else INPUT_IDS
    ids = _numbers_of(record, ids_key)
    if len(ids) and ids.dtype.kind != "i":
        raise RecordError(f"has ids that are not written as integers, such as {ids[0]}. Save them as integers.")
    if len(ids) and not 0 <= ids.min() <= ids.max() < ID_LIMIT:
        raise RecordError(f"has ids from {ids.min()} to {ids.max()}, which no vocabulary has.")
    is_attended = np.ones(len(ids), bool)
    if ATTENTION_MASK in record:
        is_attended = _numbers_of(record, ATTENTION_MASK, len(ids)) != 0

    mask = np.ones(len(ids), bool)
    for key in _mask_keys(record):
        values = _numbers_of(record, key, len(ids))
        if key == "labels":
            counts = values >= 0
            if (values != ids)[counts & is_attended].any():
                raise RecordError("has labels that are neither its ids nor -100. Save them without a shift.")
        else:
            counts = values == 1
            if values[~counts].any():
                raise RecordError(f"has values other than 0 and 1 under {key!r}. Weights are not applied.")
        mask &= counts
    return MaskedIds(ids=ids[is_attended].astype(np.int32), mask=mask[is_attended])


def refuse_other_masks(record: Record) -> None:
    """Refuse a line of ids that has a mask under a key which is not read."""
    for key, values in record.items():
        if key in MASK_KEYS or not isinstance(values, list):
            continue
        hiding_value = 0 if is_named_as_weights(key) else -100
        if hiding_value in values[1:]:
            raise RecordError(f"has a loss mask under {key!r}. Only {', '.join(MASK_KEYS)} are applied, so rename it.")


def _numbers_of(record: Record, key: str, length: int | None = None) -> np.ndarray:
    """Return a field that must be a list of numbers, and of this length if one is given."""
    try:
        values = np.asarray(record[key])
    except ValueError:  # lists of unequal lengths
        values = np.asarray(None)
    if values.ndim != 1 or values.dtype.kind not in "bif":
        raise RecordError(f"should have a list of numbers under {key!r}. Mend or drop it.")
    if length not in (None, len(values)):
        raise RecordError(f"has {length:,} ids, and {len(values):,} values under {key!r}. Mend or drop it.")
    return values

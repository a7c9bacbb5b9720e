"""Harmony's special tokens, and what a message's header says about its body.

A message is `<|start|>assistant<|channel|>final<|message|>Hello<|end|>`. A prompt ends after the
role, and the last message of a turn ends with `<|return|>` or `<|call|>`.
"""

import re
from enum import Enum, auto

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
RETURN = "<|return|>"
CALL = "<|call|>"
MESSAGE_ENDS = (END, RETURN, CALL)

ROLE = f"{START}assistant"
# Each of these follows the role.
ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
FINAL = f"{CHANNEL}final{MESSAGE}"
COMMENTARY = f"{CHANNEL}commentary"  # A recipient may come next.

_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=")


class Part(Enum):
    """The stretches of a turn."""

    HEADER = auto()
    THOUGHT = auto()
    PREAMBLE = auto()  # Commentary for the user, which more messages follow.
    CALL = auto()
    FINAL = auto()


def body_after(header: str) -> Part:
    """The recipient of a call may stand before the channel or after it."""
    named = _CHANNEL_NAME.search(header)
    channel = named[1] if named else ""
    if channel != "final" and _RECIPIENT.search(header):
        return Part.CALL
    return {"analysis": Part.THOUGHT, "commentary": Part.PREAMBLE}.get(channel, Part.FINAL)


def may_begin_header(text: str) -> bool:
    """Whether the model is writing a header after the role, and has not gone straight to text."""
    text = text.lstrip()
    return text.startswith((START, CHANNEL, "to=")) or "to=".startswith(text)

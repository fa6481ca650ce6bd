"""Give a prompt the bytes of its attachments, and estimate its tokens without them."""

import base64
import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from runtime.scheduler.rates import estimate_tokens
from runtime.values.attachments import Attachment, detect_media_type
from runtime.values.messages import PromptMessage, leave_out_attachments
from runtime.values.model import LlmCall, Model, Prompt

logger = logging.getLogger("runtime")

# From an attachment's id to its bytes.
ReadBlob = Callable[[str], Awaitable[bytes | None]]

# A JSON string or a data URL that begins as the base64 of an image or a PDF does.
_ENCODED_FILE = re.compile(r'(?<=[",])(?:iVBORw0K|/9j/|R0lGOD|UklGR|JVBERi)[A-Za-z0-9+/]+=*')
# A file's estimate is its sender's word, and a call's charge delays every tenant of its model. So
# no more than this is charged in advance. The usage that the server reports settles the rest.
_MAX_FILE_CHARGE = 250_000


def charge_for_files(messages: Iterable[PromptMessage]) -> int:
    tokens = sum(ref.tokens for message in messages for ref in message.attachments)
    return min(tokens, _MAX_FILE_CHARGE)


def has_attachments(prompt: Prompt) -> bool:
    return any(message.parts and message.attachments for message in prompt.messages)


async def with_bytes(prompt: Prompt, read: ReadBlob) -> Prompt:
    """One that is gone becomes a placeholder, or it would fail every turn of its session."""
    blobs = {}
    ids = dict.fromkeys(ref.id for message in prompt.messages for ref in message.attachments)
    for blob_id in ids:
        if (data := prompt.attachments.get(blob_id) or await read(blob_id)) is None:
            logger.warning("The attachment %s is not in storage, and is left out", blob_id)
        else:
            blobs[blob_id] = data
    messages = tuple(
        leave_out_attachments(
            message, [at for at, ref in enumerate(message.attachments) if ref.id not in blobs]
        )
        for message in prompt.messages
    )
    return replace(prompt, messages=messages, attachments=blobs)


def estimate_prompt(model: Model, prompt: Prompt) -> int:
    """The tokens to charge for a prompt whose attachments have not been read yet."""
    bare = tuple(leave_out_attachments(each, range(len(each.parts))) for each in prompt.messages)
    call = LlmCall("", model.render(replace(prompt, messages=bare, attachments={})))
    return estimate_tokens(model, call) + charge_for_files(prompt.messages)


def estimate_rendered(model: Model, call: LlmCall) -> int:
    """The tokens to charge for a call of which only the text is known, with its files in base64."""
    files = 0

    def take_out(found: re.Match[str]) -> str:
        nonlocal files
        with suppress(ValueError):  # It only looked like a file.
            data = base64.b64decode(found[0])
            files += Attachment(data, detect_media_type(data) or "").ref.tokens
            return ""
        return found[0]

    text = _ENCODED_FILE.sub(take_out, call.text)
    return estimate_tokens(model, replace(call, text=text)) + min(files, _MAX_FILE_CHARGE)

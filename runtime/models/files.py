"""Attachments as they go into a request."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from runtime.models.wire import Base64
from runtime.values.attachments import Blobs
from runtime.values.messages import AttachmentRef, PromptMessage, Role, merge, plain_text

_BEFORE_FILES = "I will look at the files that the tools returned."
_WITH_FILES = "These are the files in the tool results above, in order. The user did not send them."


def encoded(ref: AttachmentRef, blobs: Blobs) -> Base64:
    return Base64(blobs[ref.id])


def data_url(ref: AttachmentRef, blobs: Blobs) -> Base64:
    return Base64(blobs[ref.id], f"data:{ref.media_type};base64,")


def pdf_name(ref: AttachmentRef) -> str:
    """OpenAI requires a name, and may go by its extension."""
    name = ref.name or "document"
    return name if name.lower().endswith(".pdf") else f"{name}.pdf"


def move_files_out_of_results(messages: Sequence[PromptMessage]) -> Sequence[PromptMessage]:
    """For an API whose tool results are text: send a round's files in a user's message after it.

    Nothing may come between a round's results, and Mistral refuses a user's message straight after
    one. So a short message of the assistant's comes first.
    """
    if not any(each.parts and each.role == Role.TOOL for each in messages):
        return messages
    moved: list[PromptMessage] = []
    for role, group in groupby(messages, key=lambda each: each.role):
        if role == Role.TOOL:
            moved += _round_then_files([*group])
        elif role == Role.USER and moved and moved[-1].role == Role.USER:
            moved.append(merge([moved.pop(), *group]))
        else:
            moved += group
    return moved


def _round_then_files(results: Sequence[PromptMessage]) -> Iterator[PromptMessage]:
    for result in results:
        # The text of a result that is nothing but files names them already.
        is_named = all(ref.placeholder in result.text for ref in result.attachments)
        yield replace(result, text=result.text if is_named else plain_text(result), parts=())
    parts = tuple(part for result in results for part in result.parts)
    if (files := PromptMessage(Role.USER, _WITH_FILES, parts=parts)).attachments:
        yield PromptMessage(Role.ASSISTANT, _BEFORE_FILES)
        yield files

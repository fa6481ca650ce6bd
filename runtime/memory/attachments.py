"""Which attachments a prompt carries. The others are named by a placeholder."""

from collections.abc import Sequence

from runtime.values.limits import Limits
from runtime.values.messages import PromptMessage, leave_out_attachments


def keep_newest(messages: Sequence[PromptMessage], limits: Limits) -> Sequence[PromptMessage]:
    """Leave out the first attachment that passes a limit, counting backwards, and all before it."""
    if not any(message.parts for message in messages):
        return messages
    kept = list(messages)
    count, size = limits.max_attachments, limits.max_total_attachment_bytes
    for index in reversed(range(len(kept))):
        too_old = 0
        for ref in reversed(kept[index].attachments):
            count, size = count - 1, size - ref.size
            too_old += count < 0 or size < 0
        kept[index] = leave_out_attachments(kept[index], range(too_old))
    return kept

"""Read the images and PDFs of a request back, in any provider's format."""

from typing import Any

from runtime.values.attachments import Attachment, attach
from runtime.values.messages import PromptMessage, Role


class ReceivedFiles:
    """The files of one request. `blobs` is what its prompt has as `attachments`."""

    def __init__(self) -> None:
        self.blobs: dict[str, bytes] = {}

    def add(self, message: PromptMessage, content: Any) -> PromptMessage:
        """Return `message` with the files that are in `content`, its text or parts on the wire."""
        files = [*filter(None, map(_read_file, content))] if isinstance(content, list) else []
        if files and message.role not in (Role.USER, Role.TOOL):
            raise ValueError(f"A {message.role} message cannot have an image or a file.")
        self.blobs |= {each.id: each.data for each in files}
        return attach(message, files)


def text_of(content: Any) -> str:
    """The text in the content of either of OpenAI's formats."""
    if isinstance(content, str):
        return content
    files = ("image_url", "file", "input_image", "input_file")
    return "".join(part["text"] for part in content if part.get("type") not in files)


def _read_file(part: Any) -> Attachment | None:
    match part.get("type"):
        case "image_url":
            return Attachment.from_data_url(part["image_url"]["url"])
        case "input_image":
            return Attachment.from_data_url(part["image_url"])
        case "file" | "input_file":
            file = part.get("file", part)
            return Attachment.from_data_url(file["file_data"], name=file["filename"])
        case "image" | "document":
            url = "data:{media_type};base64,{data}".format_map(part["source"])
            return Attachment.from_data_url(url, name=part.get("title"))
    return None

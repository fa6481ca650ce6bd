"""Turn the result of an MCP call into text and attachments."""

import base64
import json

import mcp_types as types

from runtime.errors import InvalidInputError
from runtime.values.attachments import Attachment, detect_media_type


def parts_of(result: types.CallToolResult) -> tuple[str, list[Attachment]]:
    parts = [*map(_read, result.content)]
    texts = [part for part in parts if isinstance(part, str)]
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    # Servers usually send structured content as text too, and the model needs it once.
    if result.structured_content is not None and not has_text:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(texts), [part for part in parts if isinstance(part, Attachment)]


def _read(block: types.ContentBlock) -> str | Attachment:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[Link to {block.name}: {block.uri}] {block.description or ''}".rstrip()
    if not isinstance(block, types.EmbeddedResource):
        return _file(block.data, block.mime_type)
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[{resource.uri}]\n{resource.text}"
    return _file(resource.blob, resource.mime_type or "unknown")


def _file(encoded: str, declared_type: str) -> str | Attachment:
    """The tool has run, so a file that no model takes must not cost the rest of its result."""
    try:
        data = base64.b64decode(encoded)
        # Servers often mislabel an image, and providers refuse one that is not as declared.
        if media_type := detect_media_type(data):
            return Attachment(data, media_type)
        if declared_type.startswith("text/"):
            return data.decode(errors="replace")
    except (ValueError, InvalidInputError):
        return f"[A damaged file of type {declared_type:.100} was left out.]"
    return f"[A file of type {declared_type:.100} was left out. Only images and PDFs can be shown.]"

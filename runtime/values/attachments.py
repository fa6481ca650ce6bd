"""Images and PDFs, as callers hand them over. Messages hold only an `AttachmentRef` to one."""

import base64
import hashlib
import io
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import islice
from typing import Self

import imagesize  # type: ignore[import-untyped]

from runtime.errors import InvalidInputError
from runtime.validation import mend_surrogates
from runtime.values.limits import Limits
from runtime.values.messages import PDF, AttachmentRef, PromptMessage, attachment_part

# The bytes of attachments, by id. That is all that storage knows of them.
Blobs = Mapping[str, bytes]

# The types that every provider takes, and how a file of each begins. SVG is left out on
# purpose, since it can hold scripts.
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    PDF: re.compile(rb"(\xef\xbb\xbf)?\s{0,64}%PDF-"),
}
_DATA_URL = re.compile("data:([^,]{0,1000});base64,")
_DECODE_STEP = 256 * 1024
_MAX_NAME_CHARS = 255
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")

# Providers charge for an image by its area, and scale a large one down first.
_PIXELS_PER_TOKEN = 750
_MIN_IMAGE_TOKENS = 85
_MAX_IMAGE_TOKENS = 2_500
# A page of a PDF is given to the model twice: as its text, and as a picture.
_TOKENS_PER_PAGE = 2_500
# These fill the largest contexts. A file of a few kilobytes can claim any number.
_MAX_PAGES = 400

_PAGE = re.compile(rb"/Type\s{0,8}/Page\b")
_OBJECT_STREAM = re.compile(rb"/ObjStm")
_STREAM_START = re.compile(rb"stream\r?\n")
_MAX_OBJECT_STREAMS = 500
_MAX_INFLATED_BYTES = 4 * 1024 * 1024
# Times the file's size, so that many small files cost no more than one large one.
_MAX_INFLATION = 32
# A JPEG takes about three for each segment before its size, and a segment can have 64 kB.
_MAX_HEADER_READS = 2_000


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or a PDF, to go with a message or with a tool's result.

    Attributes:
        data: The file's bytes. They must really be of `media_type`.
        media_type: One of image/png, image/jpeg, image/gif, image/webp and application/pdf.
        name: A file name, which the model and `history()` may show.
        ref: What a message holds in place of the bytes.
    """

    data: bytes = field(repr=False)
    media_type: str
    _: KW_ONLY
    name: str | None = None
    ref: AttachmentRef = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise InvalidInputError(
                f"An attachment's data must be bytes, not {type(self.data).__name__}. "
                "Read the file first: no path is opened, and no URL is fetched."
            )
        data = bytes(self.data)
        media_type = _check_media_type(self.media_type, data)
        name = _check_name(self.name)
        tokens = _TOKENS_PER_PAGE * _count_pages(data) if media_type == PDF else _image_tokens(data)
        ref = AttachmentRef(content_id(data), media_type, name, len(data), tokens)
        for key, value in {
            "data": data,
            "media_type": media_type,
            "name": name,
            "ref": ref,
        }.items():
            object.__setattr__(self, key, value)

    @classmethod
    def from_data_url(cls, url: str, *, name: str | None = None) -> Self:
        """Decode a URL such as `data:image/png;base64,...`. Any other URL is refused."""
        if not (heading := _DATA_URL.match(url) if isinstance(url, str) else None):
            raise InvalidInputError(
                "A file must come as a data URL, such as data:image/png;base64,... "
                "No URL is fetched."
            )
        try:
            data = _decode_base64(url, heading.end())
        except ValueError:
            raise InvalidInputError("The data URL does not hold valid base64.") from None
        return cls(data, heading[1], name=name)

    @property
    def id(self) -> str:
        """A hash of the bytes. `Session.attachment` takes it."""
        return self.ref.id


def check_attachments(given: object, limits: Limits) -> tuple[Attachment, ...]:
    """Check the attachments of one message."""
    if given is None:
        return ()
    if not isinstance(given, list | tuple) or not all(isinstance(a, Attachment) for a in given):
        raise InvalidInputError("attachments must be a list of Attachment(data, media_type).")
    sizes = [len(each.data) for each in given]
    for what, found, limit in (
        ("The number of attachments", len(sizes), "max_attachments"),
        ("An attachment's size in bytes", max(sizes, default=0), "max_attachment_bytes"),
        ("The attachments' size in bytes", sum(sizes), "max_total_attachment_bytes"),
    ):
        if found > (most := getattr(limits, limit)):
            raise InvalidInputError(
                f"{what} is {found}, and may be at most {most}. Send less, or raise Limits.{limit}."
            )
    return tuple(given)


def attach(message: PromptMessage, attachments: Sequence[Attachment]) -> PromptMessage:
    """Return the message with references to these, after any parts that it has."""
    if not attachments:
        return message
    added = (attachment_part(each.ref) for each in attachments)
    return replace(message, parts=(*message.parts, *added))


def _decode_base64(text: str, start: int) -> bytes:
    """Decode in steps, since each holds the GIL and so would stall the loop even from a thread."""
    pieces, rest = [], ""
    for at in range(start, len(text), _DECODE_STEP):
        rest += "".join(text[at : at + _DECODE_STEP].split())
        whole = len(rest) - len(rest) % 4
        pieces.append(base64.b64decode(rest[:whole], validate=True))
        rest = rest[whole:]
    return b"".join([*pieces, base64.b64decode(rest, validate=True)])


def blobs_of(attachments: Iterable[Attachment]) -> dict[str, bytes]:
    return {each.id: each.data for each in attachments}


def content_id(data: bytes) -> str:
    """Ids are stored, so this must not change."""
    return hashlib.sha256(data).hexdigest()[:32]


def is_content_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None


def detect_media_type(data: bytes) -> str | None:
    """The type that the bytes begin as, if it is one that can be attached."""
    return next((name for name, start in _SIGNATURES.items() if start.match(data)), None)


def _check_media_type(given: object, data: bytes) -> str:
    name = given.partition(";")[0].strip().lower() if isinstance(given, str) else ""
    name = "image/jpeg" if name == "image/jpg" else name
    if name not in _SIGNATURES:
        raise InvalidInputError(
            f"An attachment's media_type must be one of {', '.join(_SIGNATURES)}, "
            f"not {given!r:.60}."
        )
    if (found := detect_media_type(data)) != name:
        hint = f"They are {found}." if found else "Pass the file's own bytes, not base64."
        raise InvalidInputError(f"The attachment's {len(data)} bytes are not {name}. {hint}")
    return name


def _check_name(name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str) or len(name) > _MAX_NAME_CHARS or _CONTROL_CHARACTER.search(name):
        raise InvalidInputError(
            f"An attachment's name must be one line of at most {_MAX_NAME_CHARS} characters."
        )
    return mend_surrogates(name) or None


class _Header(io.BytesIO):
    """Ends after a number of reads. A file of nothing but empty segments would take seconds."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        return super().read(size) if self._reads <= _MAX_HEADER_READS else b""


def _image_tokens(data: bytes) -> int:
    try:
        width, height = imagesize.get(_Header(data), exif_rotation=False)
    except ValueError:
        width = height = 0
    if width <= 0 or height <= 0:
        raise InvalidInputError("The image is damaged: its header gives no width and height.")
    return min(max(int(width * height) // _PIXELS_PER_TOKEN, _MIN_IMAGE_TOKENS), _MAX_IMAGE_TOKENS)


def _count_pages(pdf: bytes) -> int:
    """Estimate the pages from the objects that declare one, most of which are compressed.

    A parser would be exact, but its time on a stranger's upload has no bound.
    """
    pages, room = _pages_in(pdf), min(_MAX_INFLATED_BYTES, _MAX_INFLATION * len(pdf))
    for found in islice(_OBJECT_STREAM.finditer(pdf), _MAX_OBJECT_STREAMS):
        if not (start := _STREAM_START.search(pdf, found.end(), found.end() + 208)):
            continue
        compressed = memoryview(pdf)[start.end() : start.end() + 65_536]
        try:
            objects = zlib.decompressobj().decompress(compressed, room)
        except zlib.error:
            break  # It may have used up all the room before it failed.
        pages += _pages_in(objects)
        if (room := room - len(objects)) <= 0 or pages >= _MAX_PAGES:
            break
    return min(max(pages, 1), _MAX_PAGES)


def _pages_in(objects: bytes) -> int:
    return sum(1 for _ in islice(_PAGE.finditer(objects), _MAX_PAGES))

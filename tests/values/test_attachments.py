import struct
import zlib
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import Attachment, InvalidInputError, PromptMessage, Role
from runtime.values.messages import attachment_part, is_empty
from tests.files import image, pdf, png

JPEG = b"\xff\xd8\xff\xc0\x00\x11\x08" + struct.pack(">HH", 750, 1000) + b"\x03" + bytes(40)
GIF = b"GIF89a" + struct.pack("<HH", 1000, 750) + bytes(40)
WEBP = b"RIFF\0\0\0\0WEBPVP8X\n\0\0\0\0\0\0\0\xe7\x03\0\xed\x02\0" + bytes(40)


@pytest.mark.parametrize(
    ("data", "media_type"), [(JPEG, "image/JPG"), (GIF, "image/gif"), (WEBP, "image/webp")]
)
def test_an_image_is_estimated_by_its_area(data, media_type):
    assert Attachment(data, media_type).ref.tokens == 1000


def test_a_huge_image_is_estimated_as_providers_scale_it():
    assert Attachment(b"GIF89a\xff\xff\xff\xff" + bytes(40), "image/gif").ref.tokens == 2500


def test_a_pdf_is_estimated_by_its_pages_even_if_they_are_compressed():
    packed = b"%PDF-1.5\n<</Type/ObjStm/Filter/FlateDecode>>\nstream\n" + zlib.compress(pdf(3))
    for data in (pdf(3), packed):
        assert Attachment(data, "application/pdf").ref.tokens == 7500


def packed_pdf(*streams):
    return b"%PDF-1.5\n" + b"".join(b"<</Type/ObjStm>>\nstream\n" + each for each in streams)


def test_the_pages_that_a_pdf_claims_count_only_up_to_a_bound():
    assert Attachment(pdf(5000), "application/pdf").ref.tokens == 1_000_000


@pytest.mark.parametrize("checksum_fits", [True, False])
def test_a_small_pdf_is_inflated_only_a_little(checksum_fits, monkeypatch):
    allowed, make = [], zlib.decompressobj

    def decompress(data, most):
        allowed.append(most)
        return make().decompress(data, most)

    monkeypatch.setattr(zlib, "decompressobj", lambda: Mock(decompress=decompress))
    bomb = zlib.compress(bytes(10**5))
    data = packed_pdf(bomb) if checksum_fits else packed_pdf(*[bomb[:-4] + b"none"] * 100)
    assert Attachment(data, "application/pdf").ref.tokens == 2500
    assert sum(allowed) <= 32 * len(data)


def test_the_search_for_compressed_pages_gives_up():
    data = b"%PDF-" + b"/ObjStm " * 1000 + packed_pdf(zlib.compress(pdf(3)))
    assert Attachment(data, "application/pdf").ref.tokens == 2500


def test_the_search_for_an_images_size_passes_metadata_but_gives_up():
    def with_segments(count, size):
        segment = b"\xff\xe2" + struct.pack(">H", size + 2) + bytes(size)
        return Attachment(JPEG[:2] + segment * count + JPEG[2:], "image/jpeg")

    assert with_segments(150, 65_000).ref.tokens == 1000
    with pytest.raises(InvalidInputError, match="damaged"):
        with_segments(20_000, 0)


def test_the_id_follows_from_the_bytes_alone():
    assert image(1, "a.png").id == image(1, "b.png").id != image(2, "a.png").id


def test_a_message_with_only_an_image_is_not_empty():
    ref = image(name="a.png").ref
    message = PromptMessage(Role.USER, "", parts=(attachment_part(ref),))
    assert message.attachments == (ref,)
    assert not is_empty(message)


@pytest.mark.parametrize(
    ("data", "media_type", "name", "cause"),
    [
        ("https://example.com/a.png", "image/png", None, "must be bytes"),
        (b"<svg/>", "image/svg+xml", None, "must be one of"),
        (b"<html>", "image/png", None, "not image/png"),
        (b"", "application/pdf", None, "not application/pdf"),
        (JPEG, "image/png", None, "They are image/jpeg"),
        (png()[:10], "image/png", None, "damaged"),
        (png(), "image/png", "a\nb", "one line"),
    ],
    ids=range(7),
)
def test_a_wrong_attachment_is_refused_with_the_cause(data, media_type, name, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Attachment(data, media_type, name=name)


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([(png(), "png"), (JPEG, "jpeg"), (GIF, "gif"), (WEBP, "webp")]),
    st.integers(0, 30),
    st.binary(max_size=30),
)
def test_a_damaged_image_raises_nothing_but_our_error(sample, kept, rest):
    try:
        attachment = Attachment(sample[0][:kept] + rest, f"image/{sample[1]}")
    except InvalidInputError:
        return
    assert 85 <= attachment.ref.tokens <= 2500

"""The route that gives an attachment back.

A user chose its bytes, and it comes from the app's own origin. So a browser is told not to guess
its type, not to open it as a page, and to run nothing in it if it does.
"""

from fastapi import APIRouter, Response

from runtime.server.caller import Admitted
from runtime.server.sessions import SESSION

_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    # No cache may give it to another user, or keep it after its session is deleted.
    "Cache-Control": "private, no-store",
}


async def read_attachment(caller: Admitted, conversation: str, id: str) -> Response:
    """The bytes of an image or a PDF that one of the session's messages has."""
    file = await caller.session(conversation).attachment(id)
    # Never the name that it was sent under, which could end in .html or .exe.
    name = f"{file.id}.{file.media_type.partition('/')[2]}"
    headers = {**_HEADERS, "Content-Disposition": f'attachment; filename="{name}"'}
    return Response(file.data, media_type=file.media_type, headers=headers)


def add_routes(router: APIRouter) -> None:
    """Call this last, or the route would shadow those of a session named "a/attachments"."""
    router.get(
        f"{SESSION}/attachments/{{id}}",
        response_class=Response,
        responses={200: {"content": {name: {} for name in _TYPES}}},
    )(read_attachment)

"""The console: one page, served as it is written."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import RedirectResponse, Response

# On Windows, `mimetypes` can label a script as plain text, which browsers then refuse to run.
_MEDIA_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def console_router() -> APIRouter:
    """Serve the console at `/console/`. Include it with the same prefix as the chat routes.

    Its files hold no data, so they need no key.
    """
    router = APIRouter(include_in_schema=False)
    for file in files(__name__).joinpath("static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            name = "" if file.name == "index.html" else file.name
            router.add_api_route(f"/console/{name}", _serving(file.read_bytes(), media_type))

    @router.get("/console")
    async def add_slash() -> Response:
        # Relative, so that it holds behind a proxy.
        return RedirectResponse("console/")

    return router


def _serving(body: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def console_file() -> Response:
        return Response(body, headers=_HEADERS, media_type=media_type)

    return console_file

"""Two routes that only the console's page calls. They are not part of the public API."""

import hashlib
import json
import time
from typing import Annotated
from weakref import WeakValueDictionary

import anyio
from fastapi import APIRouter, Response
from pydantic import Field

from runtime.server.caller import Admitted, UntilSent
from runtime.server.console.markdown import blocks_of
from runtime.server.errors import FieldError
from runtime.server.views import Body

MAX_CHARACTERS = 32_000
# Parsing holds the GIL, and a crafted text takes a second. So a tenant then rests for this many
# times as long, which keeps it to a fifth of a core.
_REST = 4


class Texts(Body):
    texts: Annotated[list[str], Field(max_length=100, fail_fast=True)]


async def name_owner(caller: Admitted) -> dict[str, str]:
    """A name that tells users apart, so that the page shows nobody another's draft."""
    who = caller.identity
    named = json.dumps([who.tenant, who.user, who.source]).encode()
    return {"owner": hashlib.blake2b(named, digest_size=16).hexdigest()}


def _parse(texts: list[str]) -> tuple[str, float]:
    began = time.thread_time()
    return json.dumps(list(map(blocks_of, texts))), time.thread_time() - began


def add_routes(router: APIRouter) -> None:
    parsing: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def parse_markdown(caller: Admitted, stack: UntilSent, body: Texts) -> Response:
        if sum(map(len, body.texts)) > MAX_CHARACTERS:
            raise FieldError("texts", f"Send up to {MAX_CHARACTERS} characters at a time.")
        tenant = caller.identity.tenant
        await stack.enter_async_context(parsing.setdefault(tenant, anyio.Lock()))
        blocks, seconds = await caller.service.decode(tenant, lambda: _parse(body.texts))
        stack.push_async_callback(anyio.sleep, seconds * _REST)
        return Response(blocks, media_type="application/json")

    router.get("/api/v1/console/owner", include_in_schema=False)(name_owner)
    router.post("/api/v1/console/markdown", include_in_schema=False)(parse_markdown)

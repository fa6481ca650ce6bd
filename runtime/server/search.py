"""The route that finds a caller's messages by their words."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from runtime import Role
from runtime.server.caller import Admitted


class HitView(BaseModel):
    """A message that matches. Of a long one, `text` is the part that does."""

    conversation: str
    id: str
    turn: int
    role: Role
    text: str
    created_at: datetime
    score: float
    matches: list[str]


class Hits(BaseModel):
    hits: list[HitView]


async def search_messages(
    caller: Admitted,
    q: Annotated[str, Query(min_length=1, max_length=1000, description="Words, with no syntax.")],
    conversation: Annotated[str | None, Query(description="Search only this session.")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 20,
    matches: Annotated[bool, Query(description="Name the words that match.")] = False,
) -> Hits:
    """The caller's questions and replies that match, the best first."""
    scope = caller.service.scope(caller.identity)
    found = await scope.search(q, conversation=conversation, limit=limit, matches=matches)
    return Hits(hits=[HitView.model_validate(each, from_attributes=True) for each in found])


def add_routes(router: APIRouter) -> None:
    router.get("/api/v1/search")(search_messages)

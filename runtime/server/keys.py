"""The Bearer keys of the standalone server."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from runtime import Identity, InvalidInputError

# Whom the operator's key chats as, unless it is also given as a user's.
OPERATOR = Identity("(operator)", "(operator)")
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _digest(key: str) -> bytes:
    # Digests are all of one length, so comparing them does not give a key's length away.
    return hashlib.sha256(key.encode()).digest()


def _check(name: str, key: str) -> bytes:
    if not re.fullmatch(r"[!-~]+", key):
        raise InvalidInputError(f"{name} must be printable ASCII, with no space.")
    return _digest(key)


class Keys:
    """`identify` and `require_operator` are dependencies. No error quotes a key."""

    def __init__(self, entries: Sequence[str], operator_key: str | None) -> None:
        self._users: dict[bytes, Identity] = {}
        for number, entry in enumerate(entries, 1):
            key, _, owner = entry.rpartition("=")
            tenant, _, user = (part.strip() for part in owner.partition(":"))
            if not (key and tenant and user):
                raise InvalidInputError(f"Key {number} must have the form KEY=TENANT:USER.")
            identity = Identity(tenant, user)
            if self._users.setdefault(_check(f"Key {number}", key.strip()), identity) != identity:
                raise InvalidInputError(f"Key {number} is already another user's. Change it.")
        self._operator = b""
        if operator_key is not None:
            self._operator = _check("The operator's key", operator_key)
            self._users.setdefault(self._operator, OPERATOR)

    async def identify(self, bearer: _Bearer) -> Identity:
        given = _digest(bearer.credentials if bearer else "")
        found = [who for digest, who in self._users.items() if hmac.compare_digest(digest, given)]
        if not found:
            message = "The key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return found[0]

    async def require_operator(self, bearer: _Bearer) -> None:
        await self.identify(bearer)
        if not (bearer and hmac.compare_digest(self._operator, _digest(bearer.credentials))):
            raise HTTPException(403, "This needs the operator's key.")

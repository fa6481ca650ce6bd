"""Charges in an export: a line for each stored row, after the sessions.

An import raises each stored figure to the file's, and never adds to it. So importing a file twice,
or an earlier and a later export of one database, bills nothing twice.
"""

from collections.abc import AsyncGenerator
from datetime import date
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, Strict

from runtime.storage.base import Storage
from runtime.storage.charges import ChargeRange, ChargeRow, charge_key, charge_path
from runtime.transfer.lines import ExportModel
from runtime.values.charges import NO_USER, ChargeKey, Figures, Purpose
from runtime.values.keys import check_part
from runtime.values.records import now

# Far past any real figure, and small enough that sums of them stay exact in every storage.
_Figure = Annotated[int, Field(ge=0, lt=2**48)]


def _name(text: str) -> str:
    return check_part("It", text)


class ChargeLine(ExportModel):
    """A tenant's total, or with `user` that user's part of it."""

    type: Literal["charge"]
    tenant: Annotated[str, AfterValidator(_name)]
    user: Annotated[str, AfterValidator(_name)] | None = None
    day: Annotated[date, Strict(False)]
    model: Annotated[str, AfterValidator(lambda name: name and _name(name))]
    purpose: Annotated[Purpose, Strict(False)]
    calls: _Figure = 0
    input_tokens: _Figure = 0
    output_tokens: _Figure = 0
    cached_tokens: _Figure = 0
    estimated_input: _Figure = 0
    estimated_output: _Figure = 0

    @classmethod
    def of(cls, row: ChargeRow) -> Self:
        key = charge_key(row[0])
        fields = {"type": "charge", **key._asdict(), "user": key.user or None, **row[1]._asdict()}
        return cls.model_validate(fields)

    def to_row(self) -> ChargeRow:
        key = ChargeKey(self.tenant, self.user or NO_USER, str(self.day), self.model, self.purpose)
        return charge_path(key), Figures(*(getattr(self, name) for name in Figures._fields))


class ExportedCharges(NamedTuple):
    """A page of an export's charges, from the line `line` on."""

    line: int
    rows: list[ChargeRow]

    def names_users(self) -> bool:
        return any(charge_key(path).user != NO_USER for path, _ in self.rows)


async def read_charges(storage: Storage, owner: tuple[str, ...]) -> AsyncGenerator[ChargeLine]:
    """Give the charges of everyone, or of a tenant. One user's would come without their totals."""
    if len(owner) > 1:
        return
    await storage.settle_charges(now())
    # The totals come last, so that they include all the named rows, however busy the database is.
    for named in (True, False):
        wanted: ChargeRange | None = ChargeRange.of(owner, named=named)
        while wanted is not None:
            rows, wanted = await storage.charges(wanted)
            for row in rows:
                yield ChargeLine.of(row)

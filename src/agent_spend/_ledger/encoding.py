"""The journal's values as JSON, for SQLite and Redis alike. This is part of the format.

Values are arrays in the order of their fields, so a new field goes last and has a default.
"""

import json
from collections.abc import Sequence
from typing import Any

from agent_spend._ledger.entries import Account, Row
from agent_spend._ledger.page import Booked, Kept
from agent_spend._model.events import Charge
from agent_spend._model.parts import Part
from agent_spend._model.record import Tokens
from agent_spend._model.totals import Session, Settlement

SESSION_FIELDS = tuple("memo" if name == "saved_state" else name for name in Session._fields)
"""A session's columns in SQLite, and its hash's fields in Redis."""

FORMAT_1_FIELDS = Row._fields.index("cost") + 1
"""How many of a row's fields are where format 1 has them. The others are kept beside them."""

to_json = json.JSONEncoder(separators=(",", ":"), default=dict, check_circular=False).encode


def storable(text: str) -> str:
    """A lone surrogate, which JSON and file names can yield, has no UTF-8. A NUL ends C's text."""
    encodable = text if text.isascii() else text.encode(errors="backslashreplace").decode()
    return encodable.replace("\0", "\\x00")


def row_from(fields: Sequence[Any]) -> Row:
    """With tuples where JSON has left lists."""
    row = Row(*fields)
    labels = tuple((name, value) for name, value in row.labels)
    return row._replace(labels=labels, parts=tuple(map(Part._make, row.parts)))


def kept_from(text: str) -> Kept:
    *plain, row, notes, accounts, mark, settlement = json.loads(text)
    return Kept._make(
        (
            *plain,
            row and row_from(row),
            notes,
            tuple(map(_account_from, accounts)),
            mark,
            settlement and Settlement(Session(*settlement[0]), *settlement[1:]),
        )
    )


def booked_from(text: str) -> Booked:
    send_id, place, fields = json.loads(text)
    charge = Charge(*fields)
    return Booked(send_id, place, charge._replace(tokens=charge.tokens and Tokens(*charge.tokens)))


def _account_from(fields: list[Any]) -> Account:
    account = Account(*fields)
    return account._replace(label=account.label and (account.label[0], account.label[1]))

"""The record beside a bank. In release 1 it had no `date`, and no checksum of the finished bank."""

import datetime

from calm_jax._util.types import JsonObject


def dated(record: JsonObject, written: datetime.date) -> JsonObject:
    """`written` is the date of the record's file."""
    return {"date": written.isoformat(), **record}


def tells_when_finished(record: JsonObject) -> bool:
    return "date" in record

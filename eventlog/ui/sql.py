"""The SQL editor."""

from __future__ import annotations

import io
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import lru_cache
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from eventlog import EventLogError
from eventlog.ui import gateway
from eventlog.ui.site import Form, Site, TheSite

router = APIRouter()

PAGE_ROWS = 500
CSV_ROWS = 100_000
TIMEOUT_S = 30.0
_CELL_CHARS = 2000
_PAGE_CHARS = 2_000_000
_FIRST_QUERY = "SELECT thread_id, seq, time, type, actor\nFROM events\nORDER BY time DESC\nLIMIT 20"

_running = threading.BoundedSemaphore(2)  # Each query may take a gigabyte.


@contextmanager
def _turn() -> Iterator[None]:
    if not _running.acquire(timeout=TIMEOUT_S):
        raise EventLogError("Other queries are still running. Try again in a moment.")
    try:
        yield
    finally:
        _running.release()


@lru_cache(maxsize=1)
def _views(site: Site) -> list[Any]:
    return gateway.views(site.log)


def _page(site: Site, query: str, status: int = 200, **outcome: Any) -> Response:
    limits = {"rows": PAGE_ROWS, "csv_rows": CSV_ROWS, "timeout_s": TIMEOUT_S}
    context = {"result": None, "problem": None, "audit": None, **outcome}
    return site.page("sql.html", status, query=query, views=_views(site), audits=gateway.audits(), **limits, **context)


def _answer(site: Site, query: str, audit: Any = None) -> Response:
    began = time.perf_counter()
    try:
        with _turn():
            result = gateway.restricted_sql(site.log, query, PAGE_ROWS, TIMEOUT_S)
            values = result.fetchall()
    except EventLogError as error:
        return _page(site, query, 400, problem=str(error), audit=audit)
    columns = result.columns
    cell_chars = min(_CELL_CHARS, max(40, _PAGE_CHARS // max(1, len(values) * len(columns))))
    table = {
        "columns": columns,
        "numeric": [all(_is_number(row[index]) for row in values) for index in range(len(columns))],
        "rows": [[_cell(value, cell_chars) for value in row] for row in values],
        "truncated": result._truncated,
        "took_ms": (time.perf_counter() - began) * 1000,
    }
    return _page(site, query, result=table, audit=audit)


def _is_number(value: Any) -> bool:
    return value is None or type(value) in (int, float, Decimal)


def _cell(value: Any, limit: int) -> tuple[str | None, int]:
    """Its text, and how many characters were left out."""
    text = gateway.cell(value)
    return None if value is None else text[:limit], max(0, len(text) - limit)


@router.get("/sql")
def editor(site: TheSite, audit: str = "", view: str = "") -> Response:
    """An address can name a ready query, but never bring one of its own."""
    if view and view in {known.name for known in _views(site)}:
        return _answer(site, f"SELECT * FROM {view} LIMIT 50")
    if audit in gateway.audits():
        return _answer(site, gateway.audits()[audit].sql, gateway.audits()[audit])
    if audit or view:
        raise HTTPException(404, f"There is no audit or view {audit or view!r}.")
    return _page(site, _FIRST_QUERY)


@router.post("/sql")
def run(site: TheSite, form: Form) -> Response:
    query = form.get("query", "")
    if form.get("format") != "csv":
        return _answer(site, query)
    file = io.StringIO()
    try:
        with _turn():
            result = gateway.restricted_sql(site.log, query, CSV_ROWS, TIMEOUT_S)
            if result._truncated:  # A file cannot say that it is incomplete.
                raise EventLogError(f"A download holds at most {CSV_ROWS:,} rows. Narrow it, or use 'eventlog sql'.")
            gateway.print_csv(result.columns, result, file)
    except EventLogError as error:
        return _page(site, query, 400, problem=str(error))
    headers = {"Content-Disposition": 'attachment; filename="eventlog.csv"'}
    return Response(file.getvalue(), media_type="text/csv", headers=headers)

"""Downloading a result's chunks. A link is a credential, so no message or exception holds one."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
import requests

from raygpu.databricks.transport import TIMEOUT_SECONDS, network_cause, retry_after
from raygpu.databricks.workspace import RequestFailed, Workspace

if TYPE_CHECKING:
    from databricks.sdk.service.sql import ExternalLink

CHUNK_SECONDS = 300
_BLOCK_BYTES = 1 << 16
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10


@dataclass(frozen=True)
class _Miss:
    cause: str
    retry_after: int | None = None


def fetch(
    workspace: Workspace, session: requests.Session, statement_id: str, index: int
) -> pa.Table:
    """A chunk is taken whole before any of it is used, so that a retry repeats no row."""
    deadline, pause = time.monotonic() + CHUNK_SECONDS, _FIRST_PAUSE_SECONDS
    while True:
        # A new link each time. Clouds differ in the status they give for an expired one.
        link = _link(workspace, statement_id, index)
        got = _download(session, link, deadline)
        if not isinstance(got, _Miss):
            return _parse(got, link)
        wait = max(pause, got.retry_after or 0)
        if time.monotonic() + wait >= deadline:
            raise RequestFailed(
                f"It could not be downloaded in {CHUNK_SECONDS} s ({got.cause}). Check that this "
                "machine may reach the workspace's cloud storage."
            )
        time.sleep(wait)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _link(workspace: Workspace, statement_id: str, index: int) -> "ExternalLink":
    result = workspace.ask(
        lambda client: client.statement_execution.get_statement_result_chunk_n(statement_id, index)
    )
    for link in result.external_links or ():
        if link.external_link and link.chunk_index in (index, None):
            return link
    raise RequestFailed("The warehouse gave no link to it. Read the table again.")


def _download(
    session: requests.Session, link: "ExternalLink", deadline: float
) -> bytearray | _Miss:
    try:
        with session.get(
            str(link.external_link),
            headers=link.http_headers,
            auth=lambda request: request,  # or requests would add a login from ~/.netrc
            allow_redirects=False,  # the headers hold a key that is for this host only
            stream=True,
            timeout=TIMEOUT_SECONDS,
        ) as response:
            if response.status_code != 200:
                return _Miss(f"HTTP {response.status_code}", retry_after(response.headers))
            body = bytearray()
            for block in response.iter_content(_BLOCK_BYTES):
                if time.monotonic() >= deadline:
                    return _Miss("too slow")
                body += block
            return body
    except (OSError, ValueError) as error:  # all that requests raises
        return _Miss(network_cause(error))


def _parse(body: bytearray, link: "ExternalLink") -> pa.Table:
    try:
        table = pa.ipc.open_stream(pa.py_buffer(body)).read_all()
    except (pa.ArrowException, OSError):
        raise RequestFailed("It is not a whole Arrow stream. Read the table again.") from None
    if link.row_count not in (None, len(table)):
        raise RequestFailed(
            f"It has {len(table):,} rows, and should have {link.row_count:,}. Read the table again."
        )
    return table

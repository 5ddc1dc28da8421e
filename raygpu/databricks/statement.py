"""Running one SQL statement on a warehouse, up to the point where its result can be fetched."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from raygpu.databricks.workspace import RequestFailed, Workspace

if TYPE_CHECKING:
    from databricks.sdk.service.sql import ResultManifest, StatementResponse

STATEMENT_SECONDS = 1200  # a stopped warehouse takes minutes to start
_CANCEL_SECONDS = 5
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2


def execute(workspace: Workspace, text: str, warehouse: str) -> tuple[str, "ResultManifest"]:
    """Returns the statement's id, and what its result holds."""
    from databricks.sdk.service.sql import Disposition, Format

    response = workspace.ask(
        lambda client: client.statement_execution.execute_statement(
            text,
            warehouse,
            disposition=Disposition.EXTERNAL_LINKS,
            format=Format.ARROW_STREAM,
            wait_timeout="0s",  # the id comes at once, and only with it can Ctrl-C cancel
        )
    )
    if not (statement_id := response.statement_id):
        raise RequestFailed("The host's answer has no statement in it. Check DATABRICKS_HOST.")
    try:
        response = _wait(workspace, statement_id, response)
    except BaseException:
        _cancel(workspace, statement_id)
        raise
    if _state(response) == "SUCCEEDED" and response.manifest:
        return statement_id, response.manifest
    error = response.status.error if response.status else None
    said = error.message if error else None
    raise RequestFailed(workspace.sentence(said or f"The statement ended as {_state(response)}"))


def _wait(
    workspace: Workspace, statement_id: str, response: "StatementResponse"
) -> "StatementResponse":
    deadline, pause = time.monotonic() + STATEMENT_SECONDS, _FIRST_PAUSE_SECONDS
    while _state(response) in ("PENDING", "RUNNING"):
        if time.monotonic() >= deadline:
            raise RequestFailed(
                f"The statement was still {_state(response)} after {STATEMENT_SECONDS} s, and is "
                "cancelled. Check that the warehouse starts, or use a larger one."
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        response = workspace.ask(lambda c: c.statement_execution.get_statement(statement_id))
    return response


def _cancel(workspace: Workspace, statement_id: str) -> None:
    def request() -> None:
        with contextlib.suppress(RequestFailed):
            workspace.ask(lambda client: client.statement_execution.cancel_execution(statement_id))

    # In a thread, so that Ctrl-C doesn't have to sit through the SDK's retries.
    thread = threading.Thread(target=request, daemon=True)
    thread.start()
    thread.join(_CANCEL_SECONDS)


def _state(response: "StatementResponse") -> str:
    return response.status.state.value if response.status and response.status.state else "unknown"

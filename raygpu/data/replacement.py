"""Replacing all the files of a folder as one step, where folders can't be renamed.

The new files go into a hidden folder. A marker that names them is the step: from then on they are
the table, wherever they are. Then they move into place, and the old files and the marker go.
"""

import contextlib
from collections.abc import Iterator

from raygpu.errors import StorageError
from raygpu.storage import files
from raygpu.storage.location import Location
from raygpu.storage.revisions import Documents

FORMAT = 1
_MARKER = "_replacing"
_INCOMING = "_incoming-"


def pending_files(folder: Location) -> list[Location] | None:
    """The table's files, if a writer stopped after the step and before it had tidied up."""
    if (marker := Documents(folder, FORMAT).read(_MARKER)) is None:
        return None
    if not all(map(files.is_plain_name, [marker["id"], *marker["files"]])):
        raise StorageError(f"{folder / _MARKER}.*.json names files outside its folder. Remove it.")
    incoming = folder / f"{_INCOMING}{marker['id']}"
    waiting = {entry.name for entry in incoming.entries()}
    return [(incoming if name in waiting else folder) / name for name in marker["files"]]


@contextlib.contextmanager
def replacing(folder: Location, write_id: str, names: list[str]) -> Iterator[Location]:
    """Gives the folder in which to write `names`."""
    _tidy(folder)
    incoming = folder / f"{_INCOMING}{write_id}"
    try:
        yield incoming
        if [entry.name for entry in incoming.entries()] != sorted(names):
            raise StorageError(f"Something else is writing to {folder}. Try again after it.")
    except BaseException:
        with contextlib.suppress(StorageError):
            incoming.remove()
        raise
    Documents(folder, FORMAT).write(_MARKER, {"id": write_id, "files": names})
    _tidy(folder)


def _tidy(folder: Location) -> None:
    """Finish the replacement that a marker records, and drop the remains of any other."""
    if (pending := pending_files(folder)) is not None:
        for file in pending:
            if file.parent != folder:
                file.move_to(folder / file.name)
        kept = {file.name for file in pending}
        for entry in folder.entries():
            is_old_data = "=" in entry.name or not entry.name.startswith((".", "_"))
            if is_old_data and entry.name not in kept:
                (folder / entry.name).remove()
    for entry in folder.entries():
        if entry.name.startswith((_MARKER, _INCOMING)):
            (folder / entry.name).remove()

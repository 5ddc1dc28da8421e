"""The files through which a local cluster's keeper and its users find each other."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from raygpu.processes import ProcessId
from raygpu.storage import files

FORMAT = 1


@dataclass(frozen=True)
class State:
    mark: str  # in the environment of each of the cluster's processes
    temp_dir: str
    spill_dir: str
    owner: dict[str, Any]
    nodes: list[dict[str, Any]]
    keeper: dict[str, Any] | None = None
    address: str | None = None

    def find_keeper(self) -> psutil.Process | None:
        return ProcessId(**self.keeper).find() if self.keeper else None

    def remove_folders(self) -> None:
        for folder in (self.temp_dir, self.spill_dir):
            shutil.rmtree(folder, ignore_errors=True)


class ClusterFiles:
    def __init__(self, folder: Path) -> None:
        self.token = folder / "token"
        self.log = folder / "keeper.log"
        self._state = folder / "local.json"

    def read(self) -> State:
        return State(**files.read_document(self._state, FORMAT))

    def write(self, state: State) -> None:
        files.write_document(self._state, FORMAT, asdict(state))

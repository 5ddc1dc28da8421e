"""Locations on a disk or a mount."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, Self

from raygpu.storage.location import Entry, Location

if TYPE_CHECKING:
    import pyarrow as pa

# How a mounted volume or bucket says that it has no such operation.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)
_FIXES = {
    errno.ENOSPC: "Free some space there, or choose another place.",
    errno.EDQUOT: "Free some space there, or choose another place.",
    errno.EACCES: "Check its permissions.",
    errno.EROFS: "Choose a place that can be written.",
}


class DiskLocation(Location):
    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Self:
        return cls(str(Path(os.path.expanduser(path)).absolute()))  # noqa: PTH111 (never raises)

    def local_path(self) -> Path:
        return Path(self.uri)

    def kind(self) -> Literal["file", "folder"] | None:
        with self.explained("reach"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return "folder" if stat.S_ISDIR(self.local_path().stat().st_mode) else "file"
        return None

    def entries(self, *, recursive: bool = False) -> list[Entry]:
        with self.explained("list"):
            found = _scan(self.local_path(), "", recursive, ())
            return sorted(found, key=lambda entry: entry.name)

    def open(self) -> "pa.NativeFile":
        import pyarrow as pa

        return pa.OSFile(self.uri)

    def fingerprint(self) -> str:
        checksum = 0
        for chunk in self.chunks():
            checksum = zlib.crc32(chunk, checksum)
        return f"{checksum:08x}"

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        partial = self.parent / f".{self.name[:60]}.{secrets.token_hex(4)}.partial"
        self.parent.make_folder()
        with self.explained("write"):
            try:
                with partial.local_path().open("xb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                partial._replace(self.local_path())
            finally:
                partial.local_path().unlink(missing_ok=True)

    def make_folder(self) -> None:
        with self.explained("make the folder"):
            self.local_path().mkdir(parents=True, exist_ok=True)

    def move_to(self, other: Self) -> None:
        with other.explained("write"):
            self._replace(other.local_path())

    def remove(self) -> None:
        path = self.local_path()
        with self.explained("remove"):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def allows_links(self) -> bool:
        """Whether this folder can hold hard links, which mounted volumes can't."""
        probe = self.local_path() / f".probe-{secrets.token_hex(4)}"
        with self.explained("write in"), contextlib.ExitStack() as cleanup:
            probe.touch()
            cleanup.callback(probe.unlink)
            with contextlib.suppress(OSError):
                probe.with_suffix(".link").hardlink_to(probe)
                probe.with_suffix(".link").unlink()
                return True
        return False

    def advice(self, error: OSError) -> str:
        if not error.errno:
            return f"{error}. Check that the file is whole."
        return f"{os.strerror(error.errno)}. {_FIXES.get(error.errno, 'Check the path.')}"

    def _replace(self, target: Path) -> None:
        source = self.local_path()
        try:
            source.replace(target)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            _copy_over(source, target)
            source.unlink()


def _copy_over(source: Path, target: Path) -> None:
    """With no rename, the old file can only be kept aside and put back."""
    old = target.with_name(f".{target.name[:60]}.{secrets.token_hex(4)}.old")
    try:
        if had_old := target.exists():
            shutil.copyfile(target, old)
    except BaseException:
        old.unlink(missing_ok=True)
        raise
    try:
        shutil.copyfile(source, target)
    except BaseException:
        target.unlink(missing_ok=True)
        if had_old:
            shutil.copyfile(old, target)  # if this fails too, `old` stays
            old.unlink()
        raise
    old.unlink(missing_ok=True)


def _scan(folder: Path, prefix: str, recursive: bool, above: tuple[Path, ...]) -> Iterator[Entry]:
    """Follows links to folders, but not one that leads back up."""
    if not folder.is_dir() or (real := folder.resolve()) in above:
        return
    for path in folder.iterdir():
        if not path.is_dir():
            with contextlib.suppress(FileNotFoundError):
                # A broken link is listed, so that reading it fails and no rows go missing.
                yield Entry(prefix + path.name, path.stat(follow_symlinks=path.exists()).st_size)
        elif recursive:
            yield from _scan(path, f"{prefix}{path.name}/", recursive, (*above, real))
        else:
            yield Entry(prefix + path.name, None)

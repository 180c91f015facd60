"""Unpacking zip and tar files, as plain files inside one folder whatever they hold."""

import contextlib
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from fsl_jax.data.readers.listing import check_download
from fsl_jax.errors import UserError, naming
from fsl_jax.runtime import caches
from fsl_jax.runtime.console import progress

SUFFIX = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError)
UTF8_FLAG = 0x800


def unpack(archive: Path, folder: Path) -> None:
    check_download(archive)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (
            archive.open("rb") as file,
            progress("unpack", archive.stat().st_size >> 20, "MiB") as bar,
        ):
            for name, size, content in _members(file):
                path = PureWindowsPath(name)  # which knows both separators, and drives
                if path.anchor or ".." in path.parts:
                    raise UserError(f"{archive} is refused: {name} would lie outside its folder.")
                caches.check_disk(folder, size, f"Unpacking {archive}")
                target = folder.joinpath(*path.parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with content, naming(target), target.open("wb") as copy:
                    shutil.copyfileobj(content, copy, 2**20)
                bar.update((file.tell() >> 20) - bar.n)
    except (*DAMAGE, OSError, RuntimeError) as error:  # RuntimeError: a password, an odd method
        if getattr(error, "errno", None):
            raise  # the disk's fault, not the archive's
        reason = str(error).splitlines()[0].rstrip(":")
        raise UserError(
            f"{archive} is cut off, damaged or cannot be unpacked ({reason}). Fetch it again."
        ) from None


def _members(file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Each file's name, size and content. A link counts as the member that it points to."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if is_zip:
        with zipfile.ZipFile(file) as zipped:
            files = (info for info in zipped.infolist() if not info.filename.endswith(("/", "\\")))
            yield from ((_name(info), info.file_size, zipped.open(info)) for info in files)
        return
    with tarfile.open(fileobj=file) as tar:
        for member in tar:
            if content := tar.extractfile(member):
                yield member.name, member.size, content
        tar.fileobj.read(2**20)  # a compressed stream's checksum is at its very end


def _name(member: zipfile.ZipInfo) -> str:
    """Linux and macOS write UTF-8 without setting its flag, which zipfile then reads as CP437."""
    if not member.flag_bits & UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename

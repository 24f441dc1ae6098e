"""Writing a file that others may be reading, or that holds something worth keeping."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

_NAME_KEPT = 64  # A longer name might leave no room for the suffix.


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file so that it appears whole or not at all. A process that is killed may leave `NAME.*.part`."""
    partial = path.with_name(f"{path.name[:_NAME_KEPT]}.{secrets.token_hex(8)}.part")
    try:
        partial.write_bytes(content)
        with contextlib.suppress(OSError):  # There may be no older file, or no permissions on its disk.
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)

"""Replace files so that a crash or a full disk leaves each one whole."""

import contextlib
import os
import shutil
from collections.abc import Mapping


def write_all(contents: Mapping[str, bytes]) -> None:
    """No file changes until every new one is on disk. Links and permissions stay."""
    staged = {}
    try:
        for path, data in contents.items():
            real = os.path.realpath(path)
            if os.path.exists(real) and not os.access(real, os.W_OK):
                raise PermissionError(0, "Permission denied")
            temporary = os.path.join(os.path.dirname(real), f".infinishim-{os.urandom(6).hex()}.tmp")
            with open(temporary, "xb") as file:
                staged[temporary] = real
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if os.path.exists(real):
                shutil.copymode(real, temporary)
                with contextlib.suppress(PermissionError, AttributeError):
                    os.chown(temporary, os.stat(real).st_uid, os.stat(real).st_gid)
        for temporary, path in staged.items():
            os.replace(temporary, path)
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        for temporary in staged:
            with contextlib.suppress(FileNotFoundError):
                os.remove(temporary)


def write_file(path: str | os.PathLike[str], text: str) -> None:
    """As UTF-8, making its folder if need be."""
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder; needs the name of a file")
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
        return
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    write_all({os.fspath(path): text.encode()})

"""Look for operators' names in files that are neither Python nor C++."""

import os
import re

from infinishim.audit.scan.findings import EXCUSE
from infinishim.audit.scan.languages import BUILD_FILE, OTHER
from infinishim.audit.scan.source import BinaryError, UnreadableError, decode, read_bytes, unix_lines
from infinishim.audit.scan.spellings import NAMED, OURS

_AS_CODE = re.compile(rf"(?:\w[.:]|::|import ){NAMED.pattern}|{NAMED.pattern}(?:\(|::)")
_AS_A_VALUE = re.compile(r'"infini(?:core|shim)?[.:][\w.:]+"')
_ADDED = re.compile(r"^\+")


def _telling(path: str) -> re.Pattern[str]:
    """What a line must hold for a name on it to count."""
    name = os.path.basename(path).lower()
    if name.endswith(".json"):  # a dotted name to import; reports and baselines name operators in other ways
        return _AS_A_VALUE
    if name.endswith((".patch", ".diff")):
        return _ADDED
    is_a_list = BUILD_FILE.fullmatch(name) and not name.endswith(OTHER)  # whose bare names the to-do list shows
    return _AS_CODE if is_a_list else NAMED


def named_in(path: str) -> str | None:
    """Why the file is worth a look."""
    if path.lower().endswith(".pyc"):
        return "is compiled Python with no source beside it"
    try:
        text = decode(read_bytes(path)).text
    except UnreadableError as error:
        if isinstance(error, BinaryError) and not path.lower().endswith(OTHER) and os.path.splitext(path)[1]:
            return None  # such as a checkpoint, whose first bytes looked like text
        return f"may be code, and cannot be read ({error})"
    if not OURS.search(text):
        return None
    telling = _telling(path)
    lines = (line for line in unix_lines(text).split("\n") if telling.search(line) and not EXCUSE.search(line))
    names = dict.fromkeys(name for line in lines for name in NAMED.findall(line))
    return f"names {', '.join(names)}, and is neither Python nor C++" if names else None

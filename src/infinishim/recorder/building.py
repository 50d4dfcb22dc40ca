"""Compile the recorder with the user's compiler, once, and have new processes load it."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from infinishim.recorder.symbols import SYMBOLS, Symbol
from infinishim.routing.ledger.layouts import LAYOUTS, SIZED_LAYOUTS, exact_axes
from infinishim.routing.ledger.muting import RECORDER_VARIABLE

_HERE = Path(__file__).parent
_OPTIONS = (
    "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-threadsafe-statics", "-fno-rtti",
    f"-DSIZED_LAYOUTS={SIZED_LAYOUTS}", f"-DLAYOUTS={LAYOUTS}", "-Wl,--as-needed",
)  # fmt: skip
_BY_VALUE = {"f": "float", "F": "float", "i": "int", "I": "int"}
_STUB = """\
static Stub about_{n}{{{{"{name}"}}, k{layer}, "{kinds}", "{exact}"}};
{result} stub_{n}({parameters}) asm("{name}");
{result} stub_{n}({parameters}) {{
    const Word words[] = {{{words}}};
    const Scope scope(about_{n}, words, __builtin_return_address(0));
    return {forward};
}}
"""


def _stub(number: int, symbol: Symbol) -> str:
    """Classes are passed by address, even those taken by value, so a stub can hand them on as plain words."""
    names = [f"a{at}" for at in range(len(symbol.kinds))]
    forward = f"reinterpret_cast<decltype(&stub_{number})>(scope.real)({', '.join(names)})"
    return _STUB.format(
        n=number,
        name=symbol.name,
        layer=symbol.layer,
        kinds=symbol.kinds,
        exact="".join(str(exact_axes(symbol.operator, name)) for name, _ in symbol.arguments),
        result="Returned" if symbol.returns_out else "void" if symbol.layer in ("Core", "Ops") else "int",
        parameters=", ".join(f"{_BY_VALUE.get(kind, 'Word')} a{at}" for at, kind in enumerate(symbol.kinds)),
        words=", ".join(f"word({name})" for name in names),
        forward=f"scope.described(about_{number}, words, {forward})" if symbol.layer == "Describe" else forward,
    )


def compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    seen = f"CXX is {named[0]!r}, which was not found" if named else "none of c++, g++ and clang++ is on PATH"
    raise ValueError(f"--native builds its recorder on first use, and {seen}; needs a C++17 compiler")


def _compile(stubs: str, library: Path) -> None:
    command = compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=library.parent)
    except OSError as error:
        raise OSError(f"{library.parent} cannot be written: {error.strerror}; needs XDG_CACHE_HOME set") from None
    with scratch as folder:
        Path(folder, "stubs.inc").write_text(stubs)
        built = Path(folder, library.name)
        command += [*_OPTIONS, f"-I{folder}", str(_HERE / "recorder.cc"), "-o", str(built), "-ldl", "-lpthread"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode or not built.exists():
            output = "".join(f"\n{line}" for line in done.stderr.splitlines()[:20])
            raise ValueError(f"{command[0]} could not build the recorder; needs a C++17 compiler in CXX{output}")
        os.replace(built, library)  # so that ranks which start together each find a whole file


def library() -> Path:
    """The recorder for this release and this kind of machine, built if it is not in the cache."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        raise ValueError(f"--native is not available on {platform.platform()}; needs 64-bit Linux")
    stubs = "".join(_stub(number, symbol) for number, symbol in enumerate(SYMBOLS.values()))
    sources = [path.read_bytes() for path in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cc")])]
    digest = hashlib.sha256(repr((stubs, sources, _OPTIONS, platform.machine(), platform.libc_ver())).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    path = cache / "infinishim" / f"recorder-{digest.hexdigest()[:16]}.so"
    if re.search(r"[ :]", str(path)):
        raise ValueError(f"{cache} holds a space or a colon, which LD_PRELOAD cannot; needs another XDG_CACHE_HOME")
    if not path.exists():
        _compile(stubs, path)
    return path


def environment(folder: Path, run_name: str) -> dict[str, str]:
    """The variables under which a process, and those that it starts, count their C++ calls into `folder`."""

    def extended(name: str, value: object) -> str:
        return ":".join(filter(None, (str(value), os.environ.get(name))))

    variables = {
        "LD_PRELOAD": extended("LD_PRELOAD", library()),
        "ASAN_OPTIONS": extended("ASAN_OPTIONS", "verify_asan_link_order=0"),  # or a sanitised program will not start
        RECORDER_VARIABLE: str(folder / f"{run_name}-{socket.gethostname()}"),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"--ledger is {folder}; needs a writable folder ({error.strerror})") from None
    return variables

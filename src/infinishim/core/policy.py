"""The settings that steer routing: from the environment, for the process, or for a thread or task."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from infinishim.core.reasons import Reason
from infinishim.core.tuning import Orders
from infinishim.core.tuning import load as load_tuning


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """See `infinishim.routing.policy`. Equal settings share one instance, so a policy is cheap to key on."""

    providers: tuple[str, ...] | None = None
    fallback: bool = True
    finite_cache: bool = False
    check: bool = False
    verify: float = 0.0
    on_mismatch: str = "warn"
    reproducers: str | None = None
    tuning: Orders = ()
    target: str | None = None
    batch_invariant: bool = False
    by_fixture: bool = False
    """Set by the pytest fixture that forces each route in turn: no message is to advise undoing that."""
    dry_run: bool = False
    """Set by `explain`: stop at the decision."""
    as_if: str | None = None
    """Set by `explain`: decide as if this target and its device were present."""

    @property
    def binds_upstream(self) -> bool:
        """Whether a call of an installed InfiniOps' canonical operator could break this policy."""
        return self.target is not None or self.batch_invariant

    def but(self, **changes: Any) -> "Policy":
        return _shared(*{**vars(self), **changes}.values())


BY_FIXTURE = Reason("policy", "the test asked for the legacy route")

_shared = functools.lru_cache(maxsize=256)(Policy)

_WORDS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


def _flag(value: Any) -> bool:
    flag = _WORDS.get(value.strip().lower()) if isinstance(value, str) else value
    if flag not in (True, False):
        raise TypeError("true or false")
    return bool(flag)


def _names(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str):
        value = [] if value.strip() == "none" else value.replace(",", " ").split()
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise TypeError("a list of provider names")
    return tuple(dict.fromkeys(value))


def _name(value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError("the name of a target")
    return None if value is None or value.strip() == "none" else value.strip()


def _share(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise TypeError("a share of calls from 0 to 1")


def _reaction(value: Any) -> str:
    if value not in ("warn", "raise"):
        raise TypeError('"warn" or "raise"')
    return value


def _path(value: Any) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise TypeError("a path")
    return None if value is None else os.path.abspath(value)


def _orders(value: Any) -> Orders:
    path = _path(value)
    return () if path is None else load_tuning(path)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "providers": _names,
    "fallback": _flag,
    "finite_cache": _flag,
    "check": _flag,
    "verify": _share,
    "on_mismatch": _reaction,
    "reproducers": _path,
    "tuning": _orders,
    "target": _name,
    "batch_invariant": _flag,
}


def variable(key: str) -> str:
    """The environment variable that sets a policy key."""
    return f"INFINISHIM_{key.upper()}"


def parse(settings: Mapping[str, Any], spell: Callable[[str], str] = str) -> dict[str, Any]:
    """Validate a user's settings and give them the types that `Policy` holds."""
    parsed = {}
    for key, value in settings.items():
        if key not in _PARSERS:
            raise TypeError(f"{key!r} is not a policy key; needs one of {', '.join(_PARSERS)}")
        try:
            parsed[key] = _PARSERS[key](value)
        except TypeError as needed:
            raise ValueError(f"{spell(key)} is {value!r}; needs {needed}") from None
    return parsed


_process: Policy | None = None
_local: ContextVar[Policy | None] = ContextVar("infinishim_policy", default=None)


on_binding: list[Callable[[], None]] = []
"""Called whenever a policy that `binds_upstream` is about to apply."""


def _applying(policy: Policy) -> Policy:
    if policy.binds_upstream:
        for callback in list(on_binding):
            callback()
    return policy


def process_policy() -> Policy:
    """The policy outside any `scoped` block. The environment is read on first need."""
    global _process
    if _process is None:
        given = {key: os.environ[variable(key)] for key in _PARSERS if os.environ.get(variable(key))}
        _process = Policy().but(**parse(given, variable))
    return _process


def current() -> Policy:
    return _local.get() or _process or process_policy()


def set_for_process(policy: Policy) -> None:
    global _process
    _process = _applying(policy)


@contextlib.contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    """Change fields of the policy for this thread or task."""
    token = _local.set(_applying(current().but(**changes)))
    try:
        yield
    finally:
        _local.reset(token)

"""Whatever a release made public keeps working. samples/api-*.json is `support.surface.surface()` of that release."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from infinishim.core.policy import current
from infinishim.routing import policy
from support.surface import breaks, parameters, surface

SAMPLES = Path(__file__).with_name("samples")
RELEASED = json.loads((SAMPLES / "api-0.1.json").read_text())
KEYS = RELEASED["policy"]


def test_every_released_name_signature_and_flag_is_still_there():
    assert list(breaks(RELEASED["surface"], surface())) == []


@pytest.mark.parametrize("key", KEYS)
def test_released_policy_key_is_still_taken(key, monkeypatch):
    monkeypatch.chdir(SAMPLES)
    before = getattr(current(), key)
    with policy(**{key: KEYS[key]["example"]}):
        assert getattr(current(), key) != before


def test_released_policy_keys_keep_their_defaults_and_variables():
    def settings(variables):
        code = "import json, infinishim.core.policy as p; print(json.dumps(vars(p.current()), default=str))"
        clean = {name: value for name, value in os.environ.items() if not name.startswith("INFINISHIM_")}
        done = subprocess.run([sys.executable, "-c", code], env=clean | variables, cwd=SAMPLES, capture_output=True)
        return json.loads(done.stdout or done.stderr)

    plain, changed = settings({}), settings({each["variable"]: each["example"] for each in KEYS.values()})
    assert {key: plain[key] for key in KEYS} == {key: each["default"] for key, each in KEYS.items()}
    assert [key for key in KEYS if changed[key] == plain[key]] == []


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda q, k=1, extra=None, *, out=None, more=2: 0, None),
        (lambda q, k=1, out=None: 0, None),
        (lambda query, k=1, *, out=None: 0, "q is gone"),
        (lambda q, /, k=1, *, out=None: 0, "q is gone"),
        (lambda q, extra=None, k=1, *, out=None: 0, "k has moved"),
        (lambda q, *, k=1, out=None: 0, "k has moved"),
        (lambda q, k=2, *, out=None: 0, "k=1 is now k=2"),
        (lambda q, k, *, out=None: 0, "k=1 is now k"),
        (lambda q, k=1, *, out=None, more: 0, ":more is needed"),
    ],
)
def test_comparison_tells_an_addition_from_a_break(now, broken):
    found = list(breaks({"f": {"parameters": ["q", "k=1", ":out=None"]}}, {"f": {"parameters": parameters(now)}}))
    assert found[:1] == ([f"f: {broken}"] if broken else [])

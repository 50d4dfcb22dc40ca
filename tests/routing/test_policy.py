import asyncio
import json
import threading

import pytest

from infinishim.core import policy as core_policy
from infinishim.routing import configure, explain, policy
from support.flash_simulator import install_fa2
from support.paged import Batch
from support.routes import decode_call


@pytest.fixture(autouse=True)
def _unconfigured(monkeypatch):
    monkeypatch.setattr(core_policy, "_process", None)


def route():
    return explain(*decode_call(Batch([1], [9], page_size=256))).route


def test_blocks_nest_and_restore_after_an_error():
    with pytest.raises(KeyError), policy(providers=[]):
        with policy(check=True):
            assert route() == "legacy"
        with policy(providers=None):
            assert route() == "canonical"
        raise KeyError
    assert route() == "canonical"


def test_block_belongs_to_its_thread_and_configure_to_all():
    def in_thread():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(route()))
        thread.start()
        thread.join()
        return seen

    with policy(providers=[]):
        assert in_thread() == ["canonical"]
    configure(providers=[])
    assert in_thread() == ["legacy"]


def test_block_belongs_to_its_task():
    async def task(providers):
        with policy(providers=providers):
            await asyncio.sleep(0)
            return route()

    async def both():
        return await asyncio.gather(task([]), task(["sdpa"]))

    assert asyncio.run(both()) == ["legacy", "canonical"]


def test_environment_sets_the_policy_and_configure_overrides_it(monkeypatch):
    for name, value in {"PROVIDERS": "fa2, native", "FALLBACK": "0", "FINITE_CACHE": "True", "VERIFY": ".5"}.items():
        monkeypatch.setenv(f"INFINISHIM_{name}", value)
    configure(verify=0.25)
    now = core_policy.current()
    assert (now.providers, now.fallback, now.finite_cache, now.verify) == (("fa2", "native"), False, True, 0.25)


def test_target_and_batch_invariance_have_variables(monkeypatch):
    monkeypatch.setenv("INFINISHIM_TARGET", "infiniops")
    monkeypatch.setenv("INFINISHIM_BATCH_INVARIANT", "1")
    assert (core_policy.current().target, core_policy.current().batch_invariant) == ("infiniops", True)


def test_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("INFINISHIM_FALLBACK", "maybe")
    with pytest.raises(ValueError, match="INFINISHIM_FALLBACK is 'maybe'; needs true or false"):
        route()


@pytest.mark.parametrize("setter", [policy, configure])
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"provider": "fa2"}, TypeError, "'provider' is not a policy key"),
        ({"providers": ["flash"]}, ValueError, "providers names 'flash'; needs names from native, fa2"),
        ({"providers": 3}, ValueError, "providers is 3; needs a list"),
        ({"target": "h100"}, ValueError, "target is 'h100'; needs one of .*infiniops"),
        ({"target": ["fa2"]}, ValueError, "needs the name of a target"),
        ({"batch_invariant": "mostly"}, ValueError, "batch_invariant is 'mostly'; needs true or false"),
        ({"verify": 2}, ValueError, "verify is 2; needs a share"),
        ({"on_mismatch": "ignore"}, ValueError, "on_mismatch is 'ignore'"),
        ({"tuning": "absent.json"}, ValueError, "cannot be read"),
    ],
)
def test_bad_setting_is_named_and_changes_nothing(settings, error, message, setter):
    with pytest.raises(error, match=message):
        setter(check=True, **settings)
    assert not core_policy.current().check


def tuning_file(folder, encoding="utf-8", **fields):
    orders = {"nvidia-9.0": {"decode-small": ["gone", "fa2", "native"]}}
    path = folder / "tuning.json"
    path.write_text(json.dumps({"format": "infinishim-tuning", "version": 1, "orders": orders, **fields}), encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tuning_file_reorders_its_kind_of_call_only(encoding, tmp_path, fresh_router, monkeypatch):
    install_fa2(monkeypatch)
    small, large = (decode_call(Batch([1] * size, [1] * size, page_size=256)) for size in (2, 16))
    with policy(tuning=tuning_file(tmp_path, encoding)):
        assert (explain(*small).provider, explain(*large).provider) == ("fa2", "native")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"format": 1}, "not a tuning file"),
        ({"orders": {"cpu": {"a": 1}}}, "gives 1"),
    ],
)
def test_bad_tuning_file_is_explained(fields, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        policy(tuning=tuning_file(tmp_path, **fields))

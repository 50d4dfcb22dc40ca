import pytest

from infinishim.routing import explain, policy
from support import plugins
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, prefill_call, run


def fail(*args):
    raise ImportError("undefined symbol: _ZN3c10")


@pytest.mark.parametrize(("stage", "code"), [("load", "unavailable"), ("prepare", "run-time-refusal")])
def test_failing_provider_is_reported_once_and_the_next_is_tried(stage, code, fresh_router, monkeypatch):
    plugins.register(monkeypatch, "broken", fail, load=fail if stage == "load" else str)
    batch = Batch([1], [9])
    with policy(providers=["broken", "sdpa"]), pytest.warns(RuntimeWarning, match="broken.*undefined symbol") as caught:
        for call in (decode_call, prefill_call, decode_call):
            assert_matches(run(*call(batch)), batch.expected())
        assert [reason.code for reason in explain(*decode_call(batch)).refusals["broken"]] == [code]
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1


def test_refusal_at_run_time_is_no_reason_under_a_policy_that_leaves_the_provider_out(fresh_router, monkeypatch):
    plugins.register(monkeypatch, "broken", fail)
    call = decode_call(Batch([1], [9]))
    with policy(providers=["broken"]), pytest.warns(RuntimeWarning):
        run(*call)
    with policy(providers=["fa2"]):
        assert list(explain(*call).refusals) == ["fa2"]


@pytest.mark.parametrize("kind", ["costs", "notes"])
def test_costs_and_notes_are_asked_of_a_loaded_provider_only(kind, fresh_router, monkeypatch):
    events = []

    def rule(op, platform):
        events.append(kind)
        return ()

    plugins.register(monkeypatch, "good", fail, load=lambda: events.append("load") or "1", **{kind: [rule]})
    plugins.register(monkeypatch, "broken", fail, load=fail, **{kind: [rule]})
    with policy(providers=["broken", "good"]), pytest.warns(RuntimeWarning, match="broken"):
        assert explain(*decode_call(Batch([1], [9]))).provider == "good"
    assert events == ["load", kind]

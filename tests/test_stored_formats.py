"""Files that version 1 of a format wrote must open in every later release. The audit's tests hold the other two."""

from pathlib import Path

from infinishim.core import tuning
from infinishim.routing.rerun import rerun

SAMPLES = Path(__file__).with_name("samples")


def test_version_1_tuning_file_opens():
    assert dict(tuning.load(SAMPLES / "tuning-v1.json")) == {
        ("nvidia-9.0", "decode-small"): ("native", "fa2"),
        ("nvidia-9.0", "prefill-long"): ("fa4", "native"),
    }


def test_version_1_reproducer_replays():
    plan, verdict = rerun(SAMPLES / "reproducer-v1.pt", None, None)
    assert (plan.call.operator, plan.call.tensors[0].shape) == ("infini.ops.paged_attention_infinilm", (2, 4, 8))
    assert verdict.agrees

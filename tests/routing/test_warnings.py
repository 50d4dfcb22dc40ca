import inspect
import threading
import warnings

import pytest
import torch

from infinishim.routing import InfiniLMDeprecationWarning, LegacyFallbackWarning, policy
from support.paged import Batch
from support.routes import decode_call

pytestmark = pytest.mark.usefixtures("fresh_router")


def call_here(batch):
    function, *args = decode_call(batch)
    function(*args)


LINE = inspect.getsourcelines(call_here)[1] + 2


def test_deprecation_warns_once_per_site_at_the_callers_line(recwarn):
    warnings.simplefilter("always")
    for size in (1, 1, 2):
        call_here(Batch([1] * size, [9] * size))
    function, *args = decode_call(Batch([1], [9]))
    function(*args)
    assert [(each.category, each.filename) for each in recwarn] == [(InfiniLMDeprecationWarning, __file__)] * 2
    assert [each.lineno for each in recwarn] == [LINE, inspect.currentframe().f_lineno - 2]
    assert "use flash_attn_with_kvcache" in str(recwarn[0].message)


def test_fallback_warns_once_per_set_of_reasons(recwarn):
    warnings.simplefilter("always")
    for layout in ({"index_dtype": torch.int64}, {"index_dtype": torch.int64, "heads": 2}, {"value_dim": 32}):
        call_here(Batch([1], [9], **layout))
    first, second = (str(each.message) for each in recwarn if each.category is LegacyFallbackWarning)
    assert "[index-dtype]" in first
    assert "[value-dim]" in second


def test_error_filter_raises_each_time_before_writing_and_the_call_is_still_counted(ledger):
    batch = Batch([1], [9])
    with warnings.catch_warnings(), policy(providers=[]):
        warnings.simplefilter("error", LegacyFallbackWarning)
        for _ in range(2):
            with pytest.raises(LegacyFallbackWarning):
                call_here(batch)
    assert batch.out.isnan().all()
    assert [(record.line, record.figures.calls) for record in ledger()] == [(LINE, 2)]


def test_thread_that_reaches_a_site_while_its_warning_is_being_shown_does_not_repeat_it():
    shown = []

    def show(message, *where):
        shown.append(message)
        if len(shown) == 1:
            other = threading.Thread(target=call_here, args=(Batch([1], [9]),))
            other.start()
            other.join()

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        call_here(Batch([1], [9]))
    assert [type(message) for message in shown] == [InfiniLMDeprecationWarning]


def test_same_line_of_another_file_is_another_site(recwarn):
    warnings.simplefilter("always")
    function, *args = decode_call(Batch([1], [9]))
    for path in ("<first>", "<second>"):
        exec(compile("function(*args)", path, "exec"), {"function": function, "args": args})
    assert [(each.filename, each.lineno) for each in recwarn] == [("<first>", 1), ("<second>", 1)]

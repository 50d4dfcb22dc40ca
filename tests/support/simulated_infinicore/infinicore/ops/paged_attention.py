from support.upstream import decode

from ..runtime import calls, enqueue


def paged_attention(q, k_cache, v_cache, block_tables, cache_lens, alibi_slopes=None, scale=1.0, *, out=None):
    calls.append(("paged_attention", q))
    inputs = [tensor.values for tensor in (q, k_cache, v_cache, block_tables, cache_lens)]
    enqueue(lambda: out.values.copy_(decode(*inputs, scale)))
    return out

from ..runtime import calls, enqueue


def paged_caching(k_cache, v_cache, k, v, slot_mapping):
    def work():
        slots, page_size = slot_mapping.values, k_cache.shape[2]
        for cache, rows in ((k_cache, k), (v_cache, v)):
            cache.values[slots // page_size, :, slots % page_size] = rows.values

    calls.append(("paged_caching", k))
    enqueue(work)
    return k_cache, v_cache

"""Attention for sequences of many queries, a tile of queries at a time.

No index is trusted. A length is clamped to [0, capacity], an offset to its tensor, and a page id or cache
row to the pool, so a sequence with a wild index attends to whatever the clamped one names. If query
offsets fall, the rows of `out` that they cover twice or not at all are unspecified. Nothing outside the
call's tensors is read or written.
"""

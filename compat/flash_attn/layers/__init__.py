"""Of flash-attn's layers, the rotary function that model code imports beside its attention."""

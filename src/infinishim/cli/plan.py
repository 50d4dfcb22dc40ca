"""`infinishim plan`: how many blocks and requests fit in a budget. Needs no torch."""

import dataclasses
import enum
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from infinishim.cache.capacity import Capacity, fit
from infinishim.cache.config import language_model, stated_dtype
from infinishim.cache.layout import Layout, layout_of
from infinishim.cli.usage import bad_input

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_LARGEST_CONFIG = 2**26


class Format(str, enum.Enum):
    text = "text"
    json = "json"


def command(
    config: Annotated[Path, typer.Argument(help="A model's config.json, or the folder that holds it.")],
    memory: Annotated[str, typer.Option(help="The cache's budget on each rank, such as 16GiB or 500MB.")],
    tokens: Annotated[int, typer.Option(min=1, help="The length of a request, prompt and output together.")] = 4096,
    state_slots: Annotated[
        int | None, typer.Option(min=0, help="By default, one for each request of that length that fits.")
    ] = None,
    block_size: Annotated[int, typer.Option(min=1, help="Tokens in a block.")] = 256,
    dtype: Annotated[
        str | None, typer.Option(help="The cache's; may be fp8 or int8. By default the config's, or else bfloat16.")
    ] = None,
    ssm_dtype: Annotated[str | None, typer.Option(help="By default mamba_ssm_dtype, or else the conv state's.")] = None,
    tp_size: Annotated[int, typer.Option("--tp-size", "--tp", min=1, help="Tensor-parallel ranks.")] = 1,
    output_format: Annotated[Format, typer.Option("--format")] = Format.text,
) -> None:
    """Say how many cache blocks and requests of a model fit in a memory budget."""
    with bad_input():
        budget, model = _parse_size(memory), _read(config / "config.json" if config.is_dir() else config)
        dtype = dtype or stated_dtype(language_model(model)) or "bfloat16"
        layout = layout_of(model, block_size, dtype, ssm_dtype, tp_size)
        if state_slots is None:
            state_slots = max(1, budget // (layout.slot_bytes + -(-tokens // block_size) * layout.block_bytes))
        capacity = fit(layout, budget, state_slots)
    if output_format is Format.json:
        requests = {"tokens": tokens, "max_requests": capacity.max_requests(tokens)}
        print(json.dumps({"schema": 1, **dataclasses.asdict(capacity), **requests}, indent=2))
    else:
        print(_report(layout, capacity, budget, tokens, tp_size))


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f"--memory is {text!r}; needs bytes, or a number and a unit such as GiB, MiB, GB or MB")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(_LARGEST_CONFIG)  # no more, in case it is the weights
    try:
        # Every key and value that matters is ASCII, so a stray byte in a description does no harm.
        return json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}); needs a model's config.json") from None


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.2f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"


def _report(layout: Layout, capacity: Capacity, budget: int, tokens: int, tp_size: int) -> str:
    kind = "latent" if any(layer.latent_values for layer in layout.full) else "full"
    rows = {
        "Layers": f"{len(layout.full)} {kind}, {len(layout.linear)} linear",
        "Budget": _size(budget) + (f" on each of {tp_size} ranks" if tp_size > 1 else ""),
    }
    if layout.linear:
        conv, ssm = layout.linear[0].parts
        rows["State slots"] = (
            f"{capacity.state_slots} x {_size(layout.slot_bytes)} = {_size(capacity.state_bytes)} "
            f"({conv.dtype} conv, {ssm.dtype} SSM)"
        )
    if layout.full:
        rows["KV blocks"] = (
            f"{capacity.num_blocks} x {_size(capacity.block_bytes)} = "
            f"{_size(capacity.num_blocks * capacity.block_bytes)} ({layout.full[0].parts[0].dtype}, "
            f"{capacity.num_blocks * capacity.block_size} tokens in blocks of {capacity.block_size})"
        )
    rows["Requests"] = f"{capacity.max_requests(tokens)} at once, of {tokens} tokens each"
    return "\n".join(f"{label:<13}{text}" for label, text in rows.items())

"""Why a call cannot go somewhere."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """One objection to a call.

    Attributes:
        code: Stable and countable, such as "block-size".
        message: What was seen and what is needed.
        remedy: What to change.
    """

    code: str
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"


CALL_CODES = {
    "index-dtype": "Has indices that are not int32 (int64 for slots and positions)",
    "index-stride": "Has indices that are not contiguous",
    "block-size": "Has a page size that the provider cannot take",
    "table-width": "Has a block table that reaches too many keys",
    "pool-size": "Has a cache with too many elements",
    "cache-layout": "Has a cache whose axes lie in another order",
    "dtype": "Has a dtype that the provider lacks",
    "head-dim": "Has a head size that it lacks",
    "value-dim": "Has values of another size than its keys",
    "head-count": "Has too many heads",
    "last-stride": "Has a tensor whose last stride is not 1",
    "alignment": "Has rows that do not start on 16-byte boundaries",
    "not-contiguous": "Has a tensor that must be contiguous",
    "alibi": "Uses ALiBi slopes",
    "feature": "Uses another option that the provider does not take",
    "rotary-table": "Has rotary tables that are strided or too short",
    "empty-batch": "Has no sequence or no token",
    "nan-leak": "Needs `finite_cache=True`",
    "device": "Is fine, but on a device that the provider does not run on",
    "unavailable": "Is fine, but the provider's package is missing or broken",
    "run-time-refusal": "Passed the rules, and the provider then refused it",
    "no-replacement": "Is of an operator that has no canonical form",
    "rotary-tables": "Has separate sine and cosine tables",
    "shared-positions": "Shares its positions across the batch",
    "in-place": "Rotates into another tensor",
    "missing-filter": "Leaves out top-k or top-p",
    "policy": "Was sent to legacy by the policy's `providers`",
    "last-resort": "Was sent to legacy because upstream's kernel beats plain torch",
}
"""Why the router sends a call past a provider. A plugin may add codes of its own."""

COST_CODES = {
    "copy": "Copies a tensor, or computes through a temporary",
    "host-sync": "Waits for the device, so it cannot be captured in a graph",
    "slower-kernel": "Gets a slower kernel than the provider's best for the device. This changes no order",
}
"""What an accepted call pays."""

SITE_CODES = {
    "too-many-layouts": "Made calls of more layouts than the ledger lists",
    "unreplayable": "Has a record that this release cannot replay",
    "unseen": "Has no recorded call to judge it by",
    "native": "Has calls recorded from C++, which only a target can judge",
    "edited": "Is in a file that has changed since its calls were recorded",
    "probed": "Has its old or new name looked for or replaced elsewhere",
    "needs-statement": "Stands where the statements that its rewrite needs cannot",
    "excused": "Has a comment that excuses it",
    "class": "Uses the operator's class",
    "reference": "Names the operator without calling it",
    "run-time": "Was seen only at run time",
    "alias": "Calls through an alias",
    "ambiguous": "Uses a name that may stand for something else too",
    "direct-fallback": "Calls `infinishim.legacy`",
    "name-taken": "Needs a name that means something else there",
    "star-arguments": "Unpacks `*` or `**`",
    "side-effect": "Has an argument whose evaluation cannot be moved",
    "signature": "Has arguments that do not fit the operator",
    "nested": "Stands inside another site",
    "shared-line": "Shares its line with another call",
    "implementation-index": "Computes its `implementation_index`",
    "tensor-type": "May pass tensors that are not torch's",
    "stream": "Names a stream on which the rewrite's own work would not run",
    "comment": "Has a comment inside text that the rewrite drops",
    "handled": "Has its errors or warnings caught, and its replacement gives others",
    "changes-results": "Has a rewrite that changes its results, which needs `--unsafe-fixes`",
    "rope-algo": "Computes its `algo`",
    "file": "Is in a file that cannot be rewritten",
    "platform": "Has a replacement that upstream lacks on the platform",
    "c++": "Calls InfiniCore from C++",
    "macro": "Stands in a macro, or has arguments that the preprocessor chooses",
    "template": "Has arguments whose types depend on a template",
    "fragment": "Is in a file that another includes inside braces",
    "key-offsets": "Has the keys' lengths and not their offsets",
    "needs-storage": "Needs a tensor that only its owner can allocate",
    "guarded": "Is the fallback of a canonical call",
}
"""Why the audit holds a site back, or `migrate` declines it."""

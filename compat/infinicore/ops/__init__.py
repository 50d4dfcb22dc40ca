"""One module per operator, as upstream has them: `infinicore.ops.<name>.<name>`."""

from infinishim.compat.infinicore._scope import out_of_scope

__getattr__ = out_of_scope("infinicore.ops")

"""Working with an installed InfiniOps or InfiniCore: the wrappers, and its kernels as the router's fallback."""

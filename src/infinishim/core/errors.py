"""The library's exceptions and warnings."""


class InvalidCallError(ValueError):
    """A call that no contract allows. Nothing was written."""


class NoProviderError(RuntimeError):
    """A valid call that the policy leaves nowhere to go. Nothing was written."""


class ProviderRefusedError(RuntimeError):
    """Raised by a provider that finds out at run time, before writing, that it cannot serve a call."""


class VerificationError(RuntimeError):
    """A routed call's result differs from that of an independent implementation."""


class VerificationWarning(RuntimeWarning):
    """As `VerificationError`, under `on_mismatch="warn"`."""


class InfiniLMDeprecationWarning(DeprecationWarning):
    """A `*_infinilm` operator was called."""


class LegacyFallbackWarning(DeprecationWarning):
    """A call ran on the legacy implementation."""

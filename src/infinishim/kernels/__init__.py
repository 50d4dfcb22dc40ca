"""Operations, with their Triton and torch implementations. Both routes share them, and they know neither API."""

"""What each legacy operator accepts, and the operation that it means. See `core.signature`."""

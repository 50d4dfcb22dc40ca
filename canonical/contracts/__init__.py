"""What each canonical operator accepts, and the operation that it means. See `core.signature`."""

"""Call descriptions, reasons, errors and policy. Internal: `infinishim.routing` re-exports the public names."""

"""Plain data: call descriptions, reasons, errors and the policy. Nothing here imports torch."""

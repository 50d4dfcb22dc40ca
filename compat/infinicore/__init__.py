"""Stands in for `infinicore`."""

"""Stands in for the `infini` package."""

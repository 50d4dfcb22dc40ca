"""Run a call a second time, on a copy and on another implementation, and compare."""

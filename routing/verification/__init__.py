"""Shadow verification: run a call again on an independent path, compare, and save what disagrees."""

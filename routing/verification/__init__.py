"""Shadow verification: choose a routed call's independent path, count the outcome, and save what disagrees."""

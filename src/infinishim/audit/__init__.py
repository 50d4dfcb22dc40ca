"""Find legacy call sites, report on them and rewrite them. Internal: the commands and the plugin are public."""

"""The `infinishim` command, one module per subcommand."""

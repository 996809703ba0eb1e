"""The subcommands. Each module has main(arguments), which returns the exit status."""

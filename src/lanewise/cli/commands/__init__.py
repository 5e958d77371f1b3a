"""One module for each subcommand, which it defines as `command`."""

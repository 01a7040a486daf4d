"""The `rollbook` command. Each subcommand has `add_arguments` and `run`."""

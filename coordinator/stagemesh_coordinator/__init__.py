"""The coordinator, the launcher and the command line."""

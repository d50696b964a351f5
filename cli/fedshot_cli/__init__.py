"""The `fedshot` command."""

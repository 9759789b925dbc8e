"""The `opframe` command."""

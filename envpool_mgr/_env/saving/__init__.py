"""`save` and `restore`."""

"""Our side of the env's process."""

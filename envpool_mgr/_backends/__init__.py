"""How instances are started, probed and stopped."""

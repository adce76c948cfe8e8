"""The options and the factory, checked and ready to send."""

"""The Gymnasium wrapper, and the process that it runs an env in."""

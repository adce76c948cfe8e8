"""The pool: its runtime, and the handles and leases that reach it from any process."""

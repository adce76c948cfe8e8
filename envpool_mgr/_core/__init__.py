"""Every rule about slots, leases, backoff and limits: no I/O, no clock, no threads."""

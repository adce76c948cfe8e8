"""Status, counts, metrics and the incident journal."""

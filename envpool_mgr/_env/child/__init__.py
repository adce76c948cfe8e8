"""What runs beside the user's env: in its process, or in ours if it has none."""

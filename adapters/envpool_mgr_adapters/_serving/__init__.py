"""What the crystal and rubric servers share. Only `app` needs FastAPI."""

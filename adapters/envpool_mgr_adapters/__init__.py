"""Adapters for trainers and simulators. Each needs the extra of its name."""

"""Finding out why a step was skipped."""

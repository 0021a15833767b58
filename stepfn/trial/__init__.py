"""The trial: a shortcut is run beside the plain way, and is taken only if the two agree."""

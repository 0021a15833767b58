"""The output of a linear head, put off so that a cross-entropy can take it a chunk at a time."""

"""Dynamo: how it is called, which of its guards are kept, and its use as a tracer alone."""

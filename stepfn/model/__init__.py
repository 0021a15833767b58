"""A model without its tensors, and binding a state's tensors into it."""

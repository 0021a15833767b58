"""One forward and backward pass over a state's tensors."""

"""Trees of tensors: walking them, flat buffers, arithmetic and generators."""

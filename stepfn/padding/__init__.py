"""The parts of `trim_padding`."""

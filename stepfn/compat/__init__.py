"""What depends on the version of torch, the device or the C library."""

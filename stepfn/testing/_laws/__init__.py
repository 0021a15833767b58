"""The laws, each as a function that raises `Broken` or `Exempt`."""

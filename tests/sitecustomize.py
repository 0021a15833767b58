"""Python runs this first in each process that the tests start, as it is on their PYTHONPATH."""

import gc

# Importing torch and running Dynamo make so many objects that this saves a fifth of their time.
gc.set_threshold(100_000, 50, 100)

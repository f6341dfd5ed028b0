"""`make test` has every Python process run this first: pytest's, nbdev's, the kernels and Dask's workers."""

import gc

# Importing torch and its company makes a million objects that last. By default the collector starts at every 700th.
gc.set_threshold(100_000)

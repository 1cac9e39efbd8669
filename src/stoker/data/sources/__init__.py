"""A `Source` for each kind of loader.

indexed      a map-style DataLoader: `plan` runs its sampler, and `fetcher` loads a batch
streams      an iterable dataset, or any iterable: `reader` makes one pass over it
subclasses   wraps either for a DataLoader with its own `__iter__`, as `overrides` judges it
presharded   wraps any of them for a loader that gives one rank's batches already

The first two share `workers` and `unsharding`.
"""

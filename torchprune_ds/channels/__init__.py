"""Which slices of a model belong to one channel or head, and cutting them out."""

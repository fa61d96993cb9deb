"""A sweep of every op over sizes, dtypes and layouts, for a point that is slower than torch."""

"""Live counts of ads, their fields and users. Training, `score`, `load` and the service share these functions.

`decay` sums rows over time, `daily_cap` bounds what one user or the guests add, `user` counts a user's own rows,
`features` turns sums into network inputs, `offline` computes them from a whole log, and `incremental` from batches.
"""

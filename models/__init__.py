"""Which code runs a checkpoint: a file for each tuned lineage, and the general tier."""

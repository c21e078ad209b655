"""A file for each way in which checkpoints store quantised matrices."""

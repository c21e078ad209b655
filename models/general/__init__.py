"""The general tier: transformers' own model class, on our paged attention and linear kernels."""

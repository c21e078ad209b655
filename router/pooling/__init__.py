"""Embeddings, scores and classes: their routes, and the queue that takes their texts to nodes."""

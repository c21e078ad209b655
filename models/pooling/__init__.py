"""Models that give one vector for a text: embedders, rerankers and classifiers."""

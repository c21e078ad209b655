"""Serves a tiny checkpoint of every causal language model in transformers, and checks it."""

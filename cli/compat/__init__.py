"""Command lines as vLLM takes them."""

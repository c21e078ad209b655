"""The pool of KV blocks, and each sequence's share of it. No torch, clock or I/O."""

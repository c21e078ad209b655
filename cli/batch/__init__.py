"""`batonkv batch`: a file of requests, run against a server."""

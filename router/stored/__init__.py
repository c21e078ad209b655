"""Stored responses. Only a router with `--response-store` imports this folder."""

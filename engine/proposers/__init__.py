"""Speculation: tokens that are guessed, and then checked in one step."""

"""From an image's URL to its file, its pixels, and the tokens that stand for it. No torch."""

"""The tier that outlives a restart. docs/disk-cache.md gives its format."""

"""What models are built from: one rank's share of each layer, packed for a backend."""

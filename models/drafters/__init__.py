"""Models that draft for another: heads on its hidden states, or a small one of any kind."""

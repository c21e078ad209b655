"""Many teams on one fleet: who is asking, what they may use, and what they have used."""

"""The parts from which formats are described. Each part can read, enforce and write its text."""

"""The parts of the driver that generate: online batches, and the win rate."""

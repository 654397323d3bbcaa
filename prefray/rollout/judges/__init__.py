"""The three kinds of judge."""

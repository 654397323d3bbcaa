"""The roles, for a loop of your own. Each starts its actors, and releases them when it is closed.

They take the same config as `prefray.train`, and keep no checkpoints.
"""

"""The output folder: who owns its files, which run it holds, its checkpoints and its logs."""

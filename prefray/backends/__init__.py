"""How the policy's weights are held, updated and saved: in one process, or sharded over ranks."""

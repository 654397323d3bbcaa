"""What a run is, worked out from its config before Ray starts or any weights load."""

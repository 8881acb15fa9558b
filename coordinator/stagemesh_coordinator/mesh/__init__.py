"""A request's way through the coordinator."""

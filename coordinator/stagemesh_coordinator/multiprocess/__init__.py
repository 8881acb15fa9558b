"""A coordinator of several processes. Its fronts serve the clients, and its hub what they share."""

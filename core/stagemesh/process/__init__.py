"""What every process of a mesh has: its children, and its server."""

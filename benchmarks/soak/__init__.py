"""A mesh in several processes, the clients that use it well and badly, and what befalls it."""

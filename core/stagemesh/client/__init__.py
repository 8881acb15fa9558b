"""Calling a mesh from Python, and starting one."""

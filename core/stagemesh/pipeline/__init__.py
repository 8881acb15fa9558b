"""The pipeline file: reading it, checking it, and placing its stages."""

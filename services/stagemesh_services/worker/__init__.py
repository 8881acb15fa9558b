"""The process that runs one replica of one stage."""

"""The relay workload: a source and two stages that pass chunks on, each in its own process."""

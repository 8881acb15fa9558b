"""Names for the stored pipelines to find. They are never run."""

split = join = scale = None

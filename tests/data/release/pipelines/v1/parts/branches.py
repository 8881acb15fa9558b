"""Names for the stored pipelines to find. They are never run."""

Branch = None

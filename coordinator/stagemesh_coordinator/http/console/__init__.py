"""The page that shows a mesh at work."""

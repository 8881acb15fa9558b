"""What `stagemesh bench` sends, measures and reports."""

"""The built-in stages, one module or folder per model family."""

"""Sound, pictures and text as users send them."""

"""Where each replica runs, and with what share of the machine."""

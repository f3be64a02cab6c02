"""Building and timing one kernel on its own, and what the machine could do at best."""

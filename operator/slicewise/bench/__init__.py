"""Load tests, and the capacity that they show."""

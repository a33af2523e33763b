"""Deciding what runs together, and when. No tensor code."""

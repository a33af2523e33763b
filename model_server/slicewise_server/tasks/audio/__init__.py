"""Decoding sounds, and embedding them."""

"""Decoding images, and the tasks that take them."""

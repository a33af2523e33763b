"""Simulated GPUs, and NVIDIA's programs around them, with the traps of the real ones."""

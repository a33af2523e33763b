"""The decisions about a ModelPool: its pods, their number, and the state of its members."""

"""Replaying a trace of requests against the scaling policy and its rivals."""

"""Plays LeaderWorkerSet, whose own program is published only as an image. It follows the release 0.10."""

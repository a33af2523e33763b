"""Names the variables by which the operator tells a server about its pod, and the port that both must know."""

GPU_MEMORY_VARIABLE = "SLICEWISE_GPU_MEMORY_MIB"
"""Holds the server's part of the memory of a card that it shares."""
IMMUTABLE_SOURCE_VARIABLE = "SLICEWISE_IMMUTABLE_SOURCE"
"""It is set if the model's files are in an image. They cannot change, and so need not be copied."""
GROUP_PORT = 8412
"""The leader of a group listens here for its workers."""

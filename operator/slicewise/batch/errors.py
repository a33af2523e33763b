"""The error that ends a batch. What has been written stays, and the same command goes on from there."""


class BatchError(Exception):
    pass

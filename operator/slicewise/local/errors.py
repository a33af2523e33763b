"""The one error of the local cluster."""


class ClusterError(Exception):
    """The local cluster cannot do what was asked. The message is for the user."""

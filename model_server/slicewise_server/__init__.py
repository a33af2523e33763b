"""The Slicewise model server."""

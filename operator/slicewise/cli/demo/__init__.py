"""`slicewise demo`: the whole product in one run, on the local cluster."""

"""`slicewise batch`: sends the rows of a file to a model at low priority, and writes the answers in order."""

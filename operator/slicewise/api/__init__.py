"""The resource types, and every name that two parts of Slicewise must agree on."""

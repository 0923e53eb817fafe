"""Downloads on the login node. Each ends in a rename, so it may be interrupted."""

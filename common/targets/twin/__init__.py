"""Build a twin: a small model of random weights, with the classes and files of a target."""

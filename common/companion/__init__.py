"""A draft that trains along with a changing target, in someone else's loop."""

"""Attention for training-time test, in memory that is linear in a packed sequence's length."""

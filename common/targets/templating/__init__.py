"""Chat templates: what they must be given, how they write an answer, and what they lose."""

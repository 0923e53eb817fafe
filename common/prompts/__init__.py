"""Read users' prompts and conversations, from any file format, with their tools and media."""

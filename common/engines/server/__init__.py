"""The HTTP side of a serving engine: the connection, the client and the decoder."""

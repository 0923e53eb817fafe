"""What the serving engines share: a server process, its other nodes, and a client."""

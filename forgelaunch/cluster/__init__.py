"""The nodes as the coordinator knows them: who is in, their connections, and one attempt across them."""

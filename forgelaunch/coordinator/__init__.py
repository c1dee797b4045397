"""The job's one decision maker: join, network, gate, train, verdict, again."""

"""The job across its nodes: its phases, the watch over training, and the policy that says what follows each ending."""

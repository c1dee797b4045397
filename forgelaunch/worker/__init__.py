"""What runs in the job's own interpreter. It needs only torch and the standard library."""

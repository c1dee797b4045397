"""What shares a process with the user's script. It needs only torch and the standard library."""

"""The process that makes a script's first imports once, and what is forked from it: health checks, torchrun, workers.

It runs in the job's own interpreter, so it needs only torch and the standard library.
"""

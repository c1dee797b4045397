"""The checks that come before the script. `checks.py` lists them."""

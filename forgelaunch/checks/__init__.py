"""The checks that come before the script. `checklist.py` lists them."""

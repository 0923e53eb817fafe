"""The algorithms. Each is a folder whose `options.py` declares it; `table.py` finds them."""

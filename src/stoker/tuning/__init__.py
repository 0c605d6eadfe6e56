"""How many workers `num_workers="auto"` uses."""

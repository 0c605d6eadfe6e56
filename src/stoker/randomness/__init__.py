"""Random generators: finding them, reading and restoring their states, and seeding them."""

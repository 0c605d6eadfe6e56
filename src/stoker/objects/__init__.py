"""Looking into the user's objects, and keeping what they hold as plain data."""

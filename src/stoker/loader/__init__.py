"""Options, and wiring the other packages together."""

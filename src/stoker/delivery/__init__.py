"""The last step before the training loop: pinning."""

"""The last step before the training loop: pinning, or copying to a device."""

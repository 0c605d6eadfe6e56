"""Plans for torchvision's datasets and transforms. Imported only when one is met."""

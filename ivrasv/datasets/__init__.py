"""Lists of recordings, their labels and their augmentation."""

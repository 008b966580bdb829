"""Model training. The daemon never imports this package."""

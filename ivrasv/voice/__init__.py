"""Speaker verification: experts, the confusion matrix, passwords and decisions. No call handling."""

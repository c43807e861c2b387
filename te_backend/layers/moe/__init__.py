"""The grouped layers of a mixture of experts."""

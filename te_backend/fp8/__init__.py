"""Recipes, and the state that they keep between calls."""

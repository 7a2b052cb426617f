"""Recipes: each is a `Task` on the common engine."""

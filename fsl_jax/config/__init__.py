"""Options: their defaults, the recipes that set them, and reading and checking a user's."""

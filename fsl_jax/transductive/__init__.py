"""Test-time algorithms that use an episode's queries together."""

"""All that is known about each scheduler."""

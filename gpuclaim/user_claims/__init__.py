"""Claims that users make themselves, with or without a scheduler."""

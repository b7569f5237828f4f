"""Small tools that know nothing of claims: errors, units, processes, commands."""

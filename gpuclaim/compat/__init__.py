"""Drop-in stand-ins for the tools that gpuclaim replaces. docs/migration.md has the differences."""

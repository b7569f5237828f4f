"""Who has which GPU, and who gets which next. Nothing here knows any scheduler."""

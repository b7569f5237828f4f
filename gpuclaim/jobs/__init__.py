"""Users' jobs: rendering, submitting, supervising, following and listing them."""

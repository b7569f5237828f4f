"""Job scripts: rendering and submitting them."""

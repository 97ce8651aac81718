"""The vendor's wraps `os.getenv` to log every variable, secrets included. This one does not."""

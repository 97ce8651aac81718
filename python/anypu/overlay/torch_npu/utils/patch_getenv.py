"""The vendor's module of this name wraps `os.getenv` to log every variable, secrets included. This one does not."""

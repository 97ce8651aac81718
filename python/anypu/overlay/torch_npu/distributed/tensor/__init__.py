"""The vendor's additions to DTensor."""

"""The options of `torchair`."""

"""The options of `npugraph_ex`."""

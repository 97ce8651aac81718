"""The command line and the pytest plug-in. Kept outside `anypu` so that they start without PyTorch."""

"""Drop-in replacements for the device helper files of three training frameworks."""

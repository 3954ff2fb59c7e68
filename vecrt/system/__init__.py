"""Shared files, wake-ups and process trees: all that differs between platforms."""

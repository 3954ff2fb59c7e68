"""The classes that users step."""

"""The expression language, the mechanisms that users write in it, and their solver."""

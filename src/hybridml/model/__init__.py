"""The fitted HybridModel and its parts. Nothing here imports Lightning."""

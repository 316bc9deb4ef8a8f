"""The exception for invalid user input."""


class InputError(ValueError):
    """A setting, table or saved model is unusable. The message is one line and names the cause."""

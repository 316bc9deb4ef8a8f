"""Units for the Functional Mock-up Interface."""

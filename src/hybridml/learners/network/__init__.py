"""Networks, trained through Lightning."""

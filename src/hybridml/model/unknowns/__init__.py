"""Fitted `learn` terms, and the formula that holds them."""

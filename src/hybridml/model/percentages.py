"""Formats a coverage for the terminal and the report."""


def format_coverage(share: float) -> str:
    """`share` as a percentage, with enough decimals that only 1 gives "100%"."""
    decimals = 0
    while share < 1 and round(100 * share, decimals) == 100:
        decimals += 1
    return f"{share:.{decimals}%}"

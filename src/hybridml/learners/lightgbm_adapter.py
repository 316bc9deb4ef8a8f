"""The LightGBM adapter: its private interfaces, for which pyproject.toml bounds its version."""

from functools import cache

import lightgbm


@cache
def get_canonical_names() -> dict[str, str]:
    """The canonical name of each LightGBM option, by each of its aliases and by itself."""
    # LightGBM publishes this table only through its C interface.
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    return {alias: name for name, name_aliases in aliases.items() for alias in name_aliases}

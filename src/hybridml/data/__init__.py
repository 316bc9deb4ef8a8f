"""From typed columns to a `Dataset` and its `SplitPlan`."""

"""The statistics that fitting and `suggest` share."""

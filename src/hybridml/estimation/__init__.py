"""The one `fit`: constants, the learner and calibration."""

"""Training of the speaker network, backgrounds and calibrations."""

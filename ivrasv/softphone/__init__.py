"""A softphone that recognises the daemon's prompts and answers them, for the demo, tests and load tests."""

"""Measures the daemon under concurrent SIP calls, against a baseline of pyVoIP and CAM++."""

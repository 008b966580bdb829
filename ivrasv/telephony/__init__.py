"""Call signalling and media: SIP, RTP, and Asterisk's AudioSocket and FastAGI.

`server.TelephonyServer` is the entry point. It presents each call as a `leg.CallLeg`, and depends on
neither speaker verification nor storage.
"""

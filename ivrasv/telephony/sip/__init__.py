"""SIP signalling (RFC 3261).

`transport`, `udp`, `endpoint`, `leg` and `registration_loop` use sockets or asyncio. The other modules
are parsers and state machines, which reach the network and the clock only through `interfaces`.
"""

"""RTP and SRTP media. The per-packet code is in the kernels `rtp`, `playout` and `dtmf`."""

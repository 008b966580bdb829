"""Calls a number with pyVoIP, and saves ten seconds of the received audio as unsigned 8-bit PCM.

Usage: python pyvoip_call.py NUMBER OUTPUT_PATH
"""

import sys
import time
from pathlib import Path

from pyVoIP.VoIP import CallState, VoIPPhone

if __name__ == "__main__":
    number, output_path = sys.argv[1:]
    phone = VoIPPhone("127.0.0.1", 5070, "pyvoip", "secret", myIP="127.0.0.1", sipPort=5080)
    phone.start()
    call = phone.call(number)
    while call.state is not CallState.ANSWERED:
        time.sleep(0.05)
    time.sleep(11)
    Path(output_path).write_bytes(b"".join(call.read_audio(160, blocking=False) for _ in range(500)))
    call.hangup()
    phone.stop()

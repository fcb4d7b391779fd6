"""Opens a local address in a browser once its server answers. `make demo` uses it."""

import socket
import sys
import time
import webbrowser
from urllib.parse import urlsplit

url = sys.argv[1]
for _ in range(120):
    try:
        socket.create_connection(("127.0.0.1", urlsplit(url).port or 80), timeout=1).close()
    except OSError:
        time.sleep(0.5)
    else:
        webbrowser.open(url)
        break

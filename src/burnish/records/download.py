"""Fetching one file over HTTP(S). Slow to import, so only a hub that needs the network does."""

import time
from http.client import HTTPException
from urllib import request
from urllib.error import HTTPError, URLError

from burnish.errors import RecordsError
from burnish.version import __version__

SILENCE_SECONDS = 5.0
TOTAL_SECONDS = 60.0

_CHUNK_BYTES = 1 << 16
# Redirects are followed, as static hosts use them; but unlike urllib's own list, this leads to no other protocol.
_HANDLERS = (
    request.ProxyHandler,
    request.HTTPHandler,
    request.HTTPSHandler,
    request.HTTPRedirectHandler,
    request.HTTPDefaultErrorHandler,
    request.HTTPErrorProcessor,
    request.UnknownHandler,
)


def download(url: str, most_bytes: int) -> bytes:
    """Stops early once it has more than `most_bytes`."""
    opener = request.OpenerDirector()
    opener.addheaders = [("User-Agent", f"burnish/{__version__}")]
    for handler in _HANDLERS:
        opener.add_handler(handler())
    where = f"cannot download {url}"
    deadline = time.monotonic() + TOTAL_SECONDS
    content = bytearray()
    try:
        with opener.open(url, timeout=SILENCE_SECONDS) as response:
            while len(content) <= most_bytes and (chunk := response.read1(_CHUNK_BYTES)):
                if time.monotonic() > deadline:
                    raise RecordsError(f"it took more than {TOTAL_SECONDS:g} s", where=where)
                content += chunk
    except HTTPError as error:
        error.close()
        raise RecordsError(f"the server answered with status {error.code}", where=where) from error
    except URLError as error:
        raise RecordsError(getattr(error.reason, "strerror", None) or str(error.reason), where=where) from error
    except OSError as error:
        raise RecordsError(error.strerror or str(error), where=where) from error
    except (HTTPException, ValueError) as error:
        raise RecordsError(f"the address or the answer is not valid HTTP ({error!r})", where=where) from error
    return bytes(content)

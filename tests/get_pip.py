"""Downloads pip, which runs from its wheel, for a Python that has none. Usage: get_pip.py FILE"""

import hashlib
import re
import sys
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

INDEX = "https://pypi.org/simple/pip/"
WHEEL = "pip-25.2-py3-none-any.whl"
SHA256 = "6d67a2b4e7f14d8b31b8b52648866fa717f45a1eb70e83002f4331d07e953717"


def main(target: Path) -> None:
    link = re.search(f'href="([^"#]*{re.escape(WHEEL)})', urlopen(INDEX, timeout=60).read().decode())
    if not link:
        sys.exit(f"{INDEX} does not list {WHEEL}")
    wheel = urlopen(urljoin(INDEX, link[1]), timeout=60).read()
    if hashlib.sha256(wheel).hexdigest() != SHA256:
        sys.exit(f"{WHEEL} does not have the expected hash")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(wheel)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

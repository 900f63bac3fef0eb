"""The `shardlock` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python would hold an interrupt back until the command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run(["shardlock", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

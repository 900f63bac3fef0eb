"""The archive has this file at its top, so that Python runs the unpacked folder."""

import sys

from bundle.runner import main

sys.exit(main())

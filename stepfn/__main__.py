"""`python -m stepfn demo` and `python -m stepfn check`"""

import sys

from stepfn.demo.cli import main

if __name__ == "__main__":
    sys.exit(main())

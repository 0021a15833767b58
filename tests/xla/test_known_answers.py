"""The cases with an answer known from arithmetic, on XLA."""

import pytest

from support import on
from test_arithmetic import *  # noqa: F403

# One schedule looks its rate up in a list, and so reads the count on the host.
pytestmark = [on("xla"), pytest.mark.filterwarnings("ignore:The step is more than one graph")]

"""Elementwise ops of several inputs that broadcast together."""

import numpy as np

from opdock.testing import IDENTICAL, broadcast, masking_overflow
from opdock_standard.family import Family

family = Family("Broadcasting")

OVERFLOW = "Results that overflow a signed integer."

family.add("AddV2", masking_overflow(np.add), broadcast(), IDENTICAL, unspecified=OVERFLOW)

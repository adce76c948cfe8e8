"""For the thousands of interpreters that tests start, which spend most of their lives importing.

With Python's own threshold, a tenth of that time goes into looking for garbage that is not there.
"""

import gc

gc.set_threshold(100_000)

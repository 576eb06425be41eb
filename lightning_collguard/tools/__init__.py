"""The work behind the commands ``doctor``, ``explain`` and ``demo``."""

"""The guard: ``CollGuard`` and ``guard``, and what they run on each rank."""

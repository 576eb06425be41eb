"""Holds ``CollGuard`` and ``guard``, and what they run on each rank."""

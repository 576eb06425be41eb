"""Saves, stops, rescues and resumes a training run: ``Recovery`` for a Trainer, and ``recover`` for Fabric.

Both describe their loop as a ``job.Job``, and hand it to a ``supervisor.Supervisor``. A *boundary* is a moment between
two steps, at which no gradient is pending. At each, ``memory`` notes what the next step will overwrite, and
``agreement`` says whether the ranks save there. A *rescue* writes the state of the last boundary with no collective.
"""

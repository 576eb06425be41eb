"""Saves, stops, rescues and resumes a training run: ``Recovery`` for a Trainer, and ``recover`` for Fabric.

Both describe their loop as a ``job.Job``, and tell a ``supervisor.Supervisor`` of each *safe point*, which is just
before a batch that begins a step. A *snapshot* is what an ordinary save would write there, copied to host memory. A
thread writes a snapshot to ``dirpath`` now and then, and a *rescue* writes the latest one after a fault.
"""

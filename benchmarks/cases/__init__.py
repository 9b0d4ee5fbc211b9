"""The cases of `everything.py`, one module a job."""

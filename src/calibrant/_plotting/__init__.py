"""Matplotlib drawing routines. They take arrays or small protocols, and import Matplotlib only when called."""

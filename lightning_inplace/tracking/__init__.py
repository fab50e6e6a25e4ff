"""Sees saves and writes, and records them. It knows no framework, and changes nothing by itself."""

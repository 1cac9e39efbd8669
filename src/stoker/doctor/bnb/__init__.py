"""Diagnose and repair a bitsandbytes install."""

"""Look into, copy, seed and checksum the user's objects, without constructing any."""

"""Why a bitsandbytes install doesn't work, and its repair."""

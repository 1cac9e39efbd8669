"""A network in integers, as engines hold it. Nothing here needs torch."""

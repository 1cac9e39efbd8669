"""A network in integers, as engines hold it. Only `exporter` needs torch."""

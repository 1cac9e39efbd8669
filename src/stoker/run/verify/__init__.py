"""`stoker verify`: run a script several ways in a scratch folder, and compare what it did.

`trials` decides what to run, `processes` starts it in the folder that `scratch` makes, where it can
through a `fork_server`, `recorder` writes `records` from inside each process, and `compare` finds
and explains the first difference.
"""

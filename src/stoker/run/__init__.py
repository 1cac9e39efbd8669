"""The training runtime. Read run.py, loop.py and checkpoint/checkpointer.py, in that order."""

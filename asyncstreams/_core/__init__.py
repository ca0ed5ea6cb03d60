"""The way of a record through a task. It is synchronous, does no I/O, reads only the clocks it is given, and compiles.

Compiled code checks annotations as it runs, so users' values are `object` or `Any` here.
"""

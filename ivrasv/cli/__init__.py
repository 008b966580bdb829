"""The `ivrasv` command line.

Each module defines one command or group of commands. A command imports its implementation inside its
function, so that `ivrasv --help` does not load NumPy, Pydantic or SQLAlchemy. Command names and flags are
spelled out in the decorators and options, so renaming a function or a parameter does not change them.
"""

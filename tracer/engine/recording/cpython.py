"""The recorder has yet to import this from its new place."""

from tracer.target.cpython import Interpreter

__all__ = ["Interpreter"]

"""The parts of the task `pipeline`: loading one, checking its parameters, and giving it each kind of input."""

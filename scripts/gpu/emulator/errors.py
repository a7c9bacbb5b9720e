"""The two ways in which an emulation fails."""


class EmulationError(Exception):
    """The base of both."""


class KernelFault(EmulationError):
    """The kernel did something that is wrong on a GPU too."""


class Unsupported(EmulationError):
    """The kernel uses something that the emulator does not model."""

"""The instruction set. Each module has a table from opcodes to the functions that decode them."""

from scripts.gpu.emulator.errors import Unsupported
from scripts.gpu.emulator.instructions import (
    arithmetic,
    bits,
    control,
    conversions,
    copies,
    loads,
    tensor_cores,
    warps,
)
from scripts.gpu.emulator.instructions.decoder import Decoder
from scripts.gpu.emulator.ptx import Instruction, Kernel
from scripts.gpu.emulator.threads import Operation

_DECODERS = {
    **arithmetic.DECODERS,
    **bits.DECODERS,
    **control.DECODERS,
    **conversions.DECODERS,
    **copies.DECODERS,
    **loads.DECODERS,
    **tensor_cores.DECODERS,
    **warps.DECODERS,
}


def decode(instruction: Instruction, kernel: Kernel) -> Operation:
    """Turn an instruction into a closure that runs it on the active lanes of a warpgroup."""
    try:
        if instruction.opcode not in _DECODERS:
            raise Unsupported(f"the instruction {instruction.opcode}")
        decoder = Decoder(instruction, kernel)
        return decoder.finish(_DECODERS[instruction.opcode](decoder))
    except Unsupported as error:
        raise Unsupported(f"{error} is not emulated: {instruction}") from None

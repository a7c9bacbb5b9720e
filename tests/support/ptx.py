"""Runs a few lines of PTX in the emulator."""

import numpy as np

from scripts.gpu.emulator.grid import Program
from scripts.gpu.emulator.host import PARAMETER_SPACING, LaunchConfig
from scripts.gpu.emulator.memory import Region, buffer_address
from scripts.gpu.emulator.ptx import parse_kernel

TEMPLATE = """
.target sm_90a
.visible .entry test(
    .param .u64 rows_pointer,
    .param .u64 table_pointer
)
{
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %r<8>, %thread, %lane, %smem;
    .reg .b64 %d<4>, %row, %table;
    mov.u32 %thread, %tid.x;
    mov.u32 %lane, %laneid;
    mov.u32 %smem, __dynamic_shmem__0;
    ld.param.b64 %row, [rows_pointer];
    ld.param.b64 %table, [table_pointer];
    mad.wide.u32 %row, %thread, 16, %row;
    ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%row];
    BODY
    st.global.b32 [%row], %r0;
    ret;
}
"""


def run_ptx(body, *inputs, table=None, threads=128, blocks=1, tensor_map=None):
    """Returns each thread's %r0, which starts as 0. The inputs are the bits of %r1, %r2 and %r3.

    %table points to an array that is changed in place, and %smem to 1 KiB of shared memory.
    `[table_pointer+128]` is the descriptor of `tensor_map`.
    """
    rows = np.zeros((threads, 4), np.uint32)
    for column, values in enumerate(inputs, start=1):
        rows[:, column] = np.asarray(values).astype(np.uint32)
    table = np.zeros(64, np.uint32) if table is None else table
    parameters = np.zeros((2, PARAMETER_SPACING // 8), np.uint64)
    parameters[:, 0] = buffer_address(0), buffer_address(1)
    config = LaunchConfig((blocks, 1, 1), threads, 1024, parameters, {0: tensor_map})
    program = Program(parse_kernel(TEMPLATE.replace("BODY", body)), config)
    program.run([Region("rows", rows, writable=True), Region("table", table, writable=True)])
    return rows[:, 0]

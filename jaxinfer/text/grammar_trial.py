"""Compiles a grammar in a process that can be lost.

llguidance overflows its stack on a long chain of references, and cannot be interrupted.
"""

import subprocess
import sys

CPU_SECONDS = 3
# With a smaller stack than any that the engine's threads have.
_SCRIPT = f"""
import resource, sys, threading
from llguidance import LLMatcher, LLTokenizer
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS}, {CPU_SECONDS}))
threading.stack_size(1 << 20)
definition = sys.stdin.buffer.read().decode()
tokens = LLTokenizer("byte")
thread = threading.Thread(target=lambda: LLMatcher(tokens, definition).compute_bitmask())
thread.start()
thread.join()
"""
# A shorter grammar cannot overflow the stack, and is spared the start of a process.
SAFE_CHARACTERS = 2000


def require_tractable(definition: str) -> None:
    if len(definition) <= SAFE_CHARACTERS:
        return
    command = [sys.executable, "-P", "-c", _SCRIPT]
    if subprocess.run(command, input=definition.encode(), capture_output=True).returncode < 0:
        raise ValueError(
            f"structured_outputs: it is nested too deeply, or takes over {CPU_SECONDS} s to compile"
        )

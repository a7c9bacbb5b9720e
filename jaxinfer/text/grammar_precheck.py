"""Trying a large grammar in a subprocess before the engine compiles it.

llguidance overflows its stack on a long chain of references, and cannot be interrupted.
"""

import subprocess
import sys

CPU_SECONDS = 3
# The script compiles on a thread whose stack is smaller than that of any engine thread.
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
# A shorter grammar cannot overflow the stack, so it needs no subprocess.
SAFE_CHARACTERS = 2000


def require_tractable(definition: str) -> None:
    """Raise ValueError if compiling the grammar crashes or takes too long."""
    if len(definition) <= SAFE_CHARACTERS:
        return
    command = [sys.executable, "-P", "-c", _SCRIPT]
    if subprocess.run(command, input=definition.encode(), capture_output=True).returncode < 0:
        raise ValueError(
            f"structured_outputs: it is nested too deeply, or takes over {CPU_SECONDS} s to compile"
        )

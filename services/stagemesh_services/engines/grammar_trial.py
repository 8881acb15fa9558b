"""Compiles the grammar on its input under limits, as a program, and exits with 0 if it survives.

llguidance's own limits come too late for some schemas: `"maxItems": 2147483647` takes all the
memory that there is, and a long chain of `$ref` overflows the stack. Neither can be caught.
"""

import re
import resource
import sys

from llguidance import LLMatcher, LLTokenizer

_LIMITS = {
    resource.RLIMIT_AS: 768 << 20,
    resource.RLIMIT_CPU: 4,
    resource.RLIMIT_STACK: 2 << 20,  # No more than a thread has.
    resource.RLIMIT_CORE: 0,
}

if __name__ == "__main__":
    for kind, most in _LIMITS.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    grammar = sys.stdin.buffer.read().decode()
    LLMatcher.validate_grammar(grammar)
    # A model's tokenizer takes a second to load, so its ids become one that this tokenizer has.
    LLMatcher(LLTokenizer("byte"), re.sub(r"<\[[\d,^ -]+\]>", "<[256]>", grammar), log_level=0)

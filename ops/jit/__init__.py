"""Native code written as Python, compiled by LLVM for this processor, and cached on disk."""

"""Python's view of the compiled libraries, read from their own headers."""

import re
from pathlib import Path
from typing import Any

import cffi

FOLDER = Path(__file__).parent

ffi: Any = cffi.FFI()
ffi.cdef("""
    typedef void *ucp_context_h, *ucp_worker_h, cpu_set_t;
    const char *ucs_status_string(int status);
    void ucp_mem_print_info(const char *size_and_type, ucp_context_h context, FILE *stream);
    FILE *fmemopen(void *buffer, size_t size, const char *mode);
    int fclose(FILE *stream);
""")  # of UCX and libc, which the loop's library brings
for _header in "merging.h", "api.h":  # cffi reads neither directives nor these qualifiers, which change no layout
    ffi.cdef(re.sub(r"(?m)^#.*|\bEXPORT\b|\b_Atomic\b", "", (FOLDER / "csrc" / _header).read_text()))


def pointer(address: int) -> Any:
    return ffi.cast("void *", address)

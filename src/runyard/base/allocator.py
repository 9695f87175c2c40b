"""Settings of glibc's allocator, from which tensors on a CPU get their memory. Elsewhere they do nothing."""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Iterable, Mapping

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_PROT_NONE = 0
_TUNABLES, _TORCH_HUGE_PAGES = "GLIBC_TUNABLES", "THP_MEM_ALLOC_ENABLE"
_HUGE_PAGES = "glibc.malloc.hugetlb=1"  # from 2.35
# Each tensor leaves a scrap beside it. Kept in these caches, the scraps stop freed tensors from joining up.
_NO_SMALL_CACHES = ("glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0")
_NO_MKL_BUFFERS = "MKL_DISABLE_FAST_MM"  # those that it kept would split the heap


def variables_for_training(env: Mapping[str, str]) -> dict[str, str]:
    """Those that are read only as a process starts. The user's own win."""
    huge_pages = None if _TORCH_HUGE_PAGES in env else _HUGE_PAGES
    return {
        _TUNABLES: ":".join(filter(None, (huge_pages, *_NO_SMALL_CACHES, env.get(_TUNABLES)))),
        _NO_MKL_BUFFERS: env.get(_NO_MKL_BUFFERS, "1"),
    }


def ask_for_huge_pages() -> None:
    """Call before torch loads. PyTorch's own way aligns tensors to pages, which leaves more gaps."""
    if _glibc_version() < (2, 35) or _HUGE_PAGES not in os.environ.get(_TUNABLES, ""):
        os.environ.setdefault(_TORCH_HUGE_PAGES, "1")


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, to fault them in again at the next step."""
    if _glibc_version():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Give each large block its own mapping, so that the gaps between tensors take no memory."""
    if _glibc_version():
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def zeros_outside_the_heap(size: int) -> mmap.mmap:
    """For what lasts. In the heap it would split up the room that each step reuses."""
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def disown(blocks: Iterable[tuple[int, int]]) -> None:
    """In a fork on Linux, let go of freed memory and of these blocks, each an address and a size.

    The parent can then write there without making copies. Reading a block afterwards ends this process.
    """
    libc = ctypes.CDLL(None)
    for address, size in blocks:
        pages = range(-(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE)
        whole = ctypes.c_void_p(pages.start * mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
        if pages and libc.mprotect(*whole, _PROT_NONE) == 0:
            libc.madvise(*whole, mmap.MADV_DONTNEED)
    if _glibc_version():
        libc.malloc_trim(0)


def _glibc_version() -> tuple[int, ...]:
    name, version = platform.libc_ver()
    return tuple(map(int, version.split(".")[:2])) if name == "glibc" else ()

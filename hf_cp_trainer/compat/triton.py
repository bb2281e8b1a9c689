"""Whether a kernel that is written in Triton can run."""

from functools import cache


@cache
def has_triton() -> bool:
    """Whether Triton is installed, and can build its driver. That needs a GPU and a C compiler."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception:  # it raises whatever the import, the search for a compiler or that compiler does
        return False
    return True

//! The two barriers of the kernel's mitigations that user mode can set off, for timing.

/// Runs VERW as the kernel does. The microcode clears the buffers only for a memory operand that
/// holds a writable data selector, which the stack's is.
#[cfg(target_arch = "x86_64")]
pub fn clear_cpu_buffers() {
    let mut selector = 0u16;
    // SAFETY: both instructions are unprivileged, and touch only `selector` and the flags.
    unsafe {
        std::arch::asm!(
            "mov word ptr [{0}], ss",
            "verw word ptr [{0}]",
            in(reg) &raw mut selector,
            options(nostack),
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn clear_cpu_buffers() {}

/// Gives up indirect-branch speculation for this thread, or takes it back. Recent kernels issue an
/// IBPB each time that it is given up.
pub fn restrict_branches(is_restricted: bool) -> std::io::Result<()> {
    const SET_SPECULATION: libc::c_int = 53;
    const INDIRECT_BRANCH: libc::c_ulong = 1;
    const UNUSED: libc::c_ulong = 0;
    let state: libc::c_ulong = if is_restricted { 4 } else { 2 };
    // SAFETY: this option takes numbers, and no pointer.
    let result = unsafe { libc::prctl(SET_SPECULATION, INDIRECT_BRANCH, state, UNUSED, UNUSED) };
    super::checked(result).map(drop)
}

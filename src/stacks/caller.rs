//! Which frame of a stack is the program's own: the first past the wrappers round a syscall.

/// Files by the start of their names.
const SYSTEM_FILES: &str = "libc.so libc-2 ld-linux ld-2 ld-musl libpthread librt libm.so libdl \
    libstdc++ libc++ libgcc_s [vdso] libuv libevent libssl libcrypto libjemalloc libtcmalloc";

/// Functions by the start of their names: C's and C++'s libraries where they are linked in, Rust's,
/// Go's, and Node's.
const WRAPPER_STARTS: &str = "__ _IO_ _dl_ _start std:: core:: alloc:: libc:: nix:: rustix:: mio:: tokio::net \
    tokio::io tokio::fs syscall. runtime. runtime/ internal/ os. net.( bufio. fmt. io. time. log. \
    golang.org/x/sys uv_ node:: v8:: Builtins_ Builtin: BytecodeHandler: new_do_write";

const WRAPPERS: &str = "syscall read write open open64 openat openat64 close stat stat64 fstat \
    fstat64 fstatat fstatat64 lstat access recv recvfrom recvmsg send sendto sendmsg readv writev \
    pread pread64 pwrite pwrite64 lseek lseek64 poll select epoll_wait epoll_pwait fputs fputc puts \
    fwrite fread fgets fflush fopen fopen64 fclose printf fprintf vfprintf sched_yield usleep \
    nanosleep clock_nanosleep clock_gettime getppid getpid mmap mmap64 munmap malloc free";

fn starts_with_any(text: &str, starts: &str) -> bool {
    starts
        .split_ascii_whitespace()
        .any(|start| text.starts_with(start))
}

/// `file` is the name of the file that the function is in, if any.
pub fn is_wrapper(function: &str, file: Option<&str>) -> bool {
    let function = function.trim_start_matches(['<', '&']);
    // Node's own JavaScript is marked like `JS:*readFileSync node:fs:441:22`.
    let is_nodes_own = file.is_none() && function.contains(" node:");
    file.is_some_and(|file| starts_with_any(file, SYSTEM_FILES))
        || is_nodes_own
        || starts_with_any(function, WRAPPER_STARTS)
        || WRAPPERS
            .split_ascii_whitespace()
            .any(|name| name == function)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_and_runtimes_are_passed_over() {
        for (function, file, expected) in [
            ("tzset", Some("libc.so.6"), true),
            ("_IO_new_file_write", Some("orders"), true),
            (
                "<std::fs::File as std::io::Write>::write",
                Some("tool"),
                true,
            ),
            ("internal/poll.(*FD).Write", Some("server"), true),
            ("JS:*statSync node:fs:1:1", None, true),
            ("JS:*reload /srv/app.js:3:1", None, false),
            ("readQueryFromClient", Some("redis-server"), false),
            ("main.logRequest", Some("server"), false),
        ] {
            assert_eq!(is_wrapper(function, file), expected, "{function}");
        }
    }
}

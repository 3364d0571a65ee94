/* The library that `kptitop trial` preloads into a command. docs/trial.md has the method.
 *
 * It wraps libc's syscall functions. kptitop cuts time into slices, and posts the present one on a
 * board in shared memory. After each call a thread looks at the board. If the slice is new, the
 * thread adds its calls and CPU time to the old slice's totals, and takes up the new one's side.
 *
 * libc's own headers are left out, since they declare the wrapped names with other types. */

#include <asm/unistd.h>
#include <linux/mman.h>
#include <linux/prctl.h>

typedef unsigned long u64;

/* These mirror src/bench/trial/board.rs. */
enum change { NOTHING, NO_PCID, HUGE_PAGES, SSBD, STIBP };
enum side { PLAIN, CONTROL, CHANGED };
#define SIDE_BITS 2
#define SHARDS 64
#define SLICES 4096

struct totals {
    u64 calls, cpu_ns, added_calls_ns, padding_ns;
};

struct board {
    u64 change;
    u64 slice; /* Its number, and then its side in the low bits. */
    u64 pad_ns;
    u64 expires_ns; /* If kptitop is killed, the padding stops at this time. */
    u64 advise_huge; /* For whole runs: ask for huge pages on each new mapping. */
    u64 loaded;
    u64 refused;
    u64 crowded_pairs; /* Those in which a flush had another CPU to interrupt. */
    struct { u64 calls, own_cache_line[7]; } shards[SHARDS];
    struct totals slices[SLICES];
};

#define PAGE_BYTES 4096UL
#define HUGE_PAGE_BYTES (2UL << 20)
/* x86 empties a process's TLB when protection changes across more than 33 pages. */
#define FLUSH_BYTES (34 * PAGE_BYTES)
/* An added call that overruns its padding by this much was preempted, which is no CPU time. */
#define PREEMPTED_NS 50000
#define CLOCK_MONOTONIC 1
#define CLOCK_THREAD_CPUTIME_ID 3
#define AT_FDCWD -100
#define O_RDONLY_CLOEXEC 02000000
#define O_RDWR_CLOEXEC 02000002
#define ENOSYS 38
#define RTLD_NEXT ((void *)-1L)
#ifndef MADV_COLD
#define MADV_COLD 20
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

struct timespec { long seconds, nanoseconds; };
extern int clock_gettime(int clock, struct timespec *time);
extern void *dlsym(void *library, const char *name);
extern char *getenv(const char *name);
extern int *__errno_location(void);

/* The kernel wipes this page in a forked child, which so learns that it is a new process. */
struct process {
    long pid;
    u64 claimed_pair; /* The last pair of slices in which a thread became the one to be timed. */
    u64 crowded_pair;
    unsigned claimed_cpu;
    u64 page_size_slice; /* The last slice for which its memory was moved. */
    char *regions[CHANGED + 1];
    int is_read_only[CHANGED + 1];
};

struct thread {
    long pid, tid;
    u64 slice, claimed_pair, started_cpu_ns;
    struct totals totals;
    int is_timed, is_inside;
};

static struct board *board;
static struct process *process;
static __thread struct thread self __attribute__((tls_model("initial-exec")));

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define ADD(place, amount) __atomic_fetch_add(&(place), amount, __ATOMIC_RELAXED)
#define SWAP(place, value) __atomic_exchange_n(&(place), value, __ATOMIC_RELAXED)

/* A syscall that passes no wrapper and leaves errno alone. */
static inline long raw(long number, long a, long b, long c, long d, long e) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#else
#error "kptitop runs on x86-64 and arm64"
#endif
}

static void *map(u64 bytes, long flags, long file) {
    long address = raw(__NR_mmap, 0, bytes, PROT_READ | PROT_WRITE, flags, file);
    return address < 0 ? 0 : (void *)address;
}

static u64 clock_ns(int clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.seconds * 1000000000UL + time.nanoseconds;
}

static enum side side_of(u64 slice) { return slice & ((1 << SIDE_BITS) - 1); }
static u64 number_of(u64 slice) { return slice >> SIDE_BITS; }
static int adds_calls(void) { return board->change == NO_PCID || board->change == NOTHING; }

/* Changing the protection of touched pages empties the TLB, and of untouched ones does not. The
 * kernel flushes from the first touched page to the last, so two are enough. The outer pages keep
 * the region from merging with its neighbours, which would cost time on one side only. */
static char *new_region(int is_touched) {
    char *outer = map(FLUSH_BYTES + 2 * PAGE_BYTES, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (!outer)
        return 0;
    char *region = outer + PAGE_BYTES;
    raw(__NR_mprotect, (long)outer, PAGE_BYTES, PROT_NONE, 0, 0);
    raw(__NR_mprotect, (long)region + FLUSH_BYTES, PAGE_BYTES, PROT_NONE, 0, 0);
    if (is_touched)
        region[0] = region[FLUSH_BYTES - 1] = 1;
    return region;
}

/* Both sides make the same call, and spin until it has taken the same time. Otherwise a server's
 * clients would sleep more on one side, and waking them would pass for refill. */
static void add_padded_call(enum side side) {
    u64 start = clock_ns(CLOCK_MONOTONIC);
    if (start > LOAD(board->expires_ns))
        return;
    u64 pad_ns = LOAD(board->pad_ns);
    process->is_read_only[side] ^= 1;
    long protection = process->is_read_only[side] ? PROT_READ : PROT_READ | PROT_WRITE;
    if (raw(__NR_mprotect, (long)process->regions[side], FLUSH_BYTES, protection, 0, 0) < 0)
        ADD(board->refused, 1);
    u64 call_ns = clock_ns(CLOCK_MONOTONIC) - start;
    u64 spent_ns;
    do
        spent_ns = clock_ns(CLOCK_MONOTONIC) - start;
    while (spent_ns < pad_ns);
    int was_preempted = spent_ns > pad_ns + PREEMPTED_NS;
    self.totals.added_calls_ns += was_preempted ? pad_ns : call_ns;
    self.totals.padding_ns += was_preempted ? pad_ns : spent_ns;
}

/* A flush interrupts the process's other threads and empties their TLBs too, which KPTI does not.
 * So in each pair of slices only one thread flushes and is timed: the first to make a call. */
static int claim(u64 slice) {
    u64 pair = number_of(slice) / 2;
    unsigned cpu = 0;
    raw(__NR_getcpu, (long)&cpu, 0, 0, 0, 0);
    if (self.claimed_pair != pair && SWAP(process->claimed_pair, pair) == pair) {
        if (cpu != LOAD(process->claimed_cpu) && SWAP(process->crowded_pair, pair) != pair)
            ADD(board->crowded_pairs, 1);
        return 0;
    }
    self.claimed_pair = pair;
    SWAP(process->claimed_cpu, cpu);
    if (!process->regions[CHANGED]) {
        process->regions[CONTROL] = new_region(0);
        process->regions[CHANGED] = new_region(board->change == NO_PCID);
    }
    return process->regions[CONTROL] && process->regions[CHANGED];
}

static void set_mitigation(int is_wanted) {
    long which = board->change == SSBD ? PR_SPEC_STORE_BYPASS : PR_SPEC_INDIRECT_BRANCH;
    long speculation = is_wanted ? PR_SPEC_DISABLE : PR_SPEC_ENABLE;
    if (raw(__NR_prctl, PR_SET_SPECULATION_CTRL, which, speculation, 0, 0) < 0)
        ADD(board->refused, 1);
}

/* Advice on one small page of a huge one makes the kernel split it. */
static void move_range(u64 start, u64 end, int to_huge) {
    u64 page = (start + HUGE_PAGE_BYTES - 1) & -HUGE_PAGE_BYTES;
    for (; page + HUGE_PAGE_BYTES <= end; page += HUGE_PAGE_BYTES) {
        if (to_huge)
            raw(__NR_madvise, page, HUGE_PAGE_BYTES, MADV_COLLAPSE, 0, 0);
        else
            raw(__NR_madvise, page, PAGE_BYTES, MADV_COLD, 0, 0);
    }
}

static u64 parse_hex(const char **text) {
    u64 value = 0;
    for (; **text != '-' && **text != ' '; ++*text)
        value = value * 16 + (**text <= '9' ? **text - '0' : **text - 'a' + 10);
    ++*text;
    return value;
}

/* A line of /proc/self/maps for private anonymous memory goes on like this after its addresses. */
static void move_if_anonymous(const char *line, int to_huge) {
    /* Larger mappings are reservations, which would take minutes to step through. */
    const u64 largest_bytes = 1UL << 38;
    u64 start = parse_hex(&line);
    u64 end = parse_hex(&line);
    for (const char *wanted = "rw-p 00000000 00:00 0"; *wanted; wanted++, line++)
        if (*line != *wanted)
            return;
    if (end - start <= largest_bytes)
        move_range(start, end, to_huge);
}

static void move_memory(int to_huge) {
    long maps = raw(__NR_openat, AT_FDCWD, (long)"/proc/self/maps", O_RDONLY_CLOEXEC, 0, 0);
    if (maps < 0)
        return;
    char chunk[512], line[64];
    u64 length = 0;
    long got;
    while ((got = raw(__NR_read, maps, (long)chunk, sizeof chunk, 0, 0)) > 0) {
        for (long at = 0; at < got; at++) {
            if (chunk[at] == '\n') {
                line[length] = 0;
                move_if_anonymous(line, to_huge);
                length = 0;
            } else if (length < sizeof line - 1) {
                line[length++] = chunk[at];
            }
        }
    }
    raw(__NR_close, maps, 0, 0, 0, 0);
}

static void hand_in_totals(void) {
    /* A vforked child runs on its parent's variables, but has a clock of its own. */
    if (!self.is_timed || self.pid != process->pid || self.tid != raw(__NR_gettid, 0, 0, 0, 0, 0))
        return;
    struct totals *totals = &board->slices[number_of(self.slice) % SLICES];
    ADD(totals->cpu_ns, clock_ns(CLOCK_THREAD_CPUTIME_ID) - self.started_cpu_ns);
    ADD(totals->calls, self.totals.calls);
    ADD(totals->added_calls_ns, self.totals.added_calls_ns);
    ADD(totals->padding_ns, self.totals.padding_ns);
    self.is_timed = 0;
}

static void begin_slice(u64 slice) {
    enum side side = side_of(slice);
    hand_in_totals();
    if (!process->pid)
        process->pid = raw(__NR_getpid, 0, 0, 0, 0, 0);
    if (self.pid != process->pid)
        self.claimed_pair = 0;
    self.pid = process->pid;
    self.slice = slice;
    self.is_timed = side != PLAIN && (!adds_calls() || claim(slice));
    if (!self.is_timed)
        return;
    if (board->change == SSBD || board->change == STIBP)
        set_mitigation(side == CHANGED);
    if (board->change == HUGE_PAGES && SWAP(process->page_size_slice, slice) != slice)
        move_memory(side == CHANGED);
    self.tid = raw(__NR_gettid, 0, 0, 0, 0, 0);
    self.totals.calls = self.totals.added_calls_ns = self.totals.padding_ns = 0;
    self.started_cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

static void after_call(void) {
    /* A signal handler may make a call while this one is being dealt with. */
    if (!board || self.is_inside)
        return;
    self.is_inside = 1;
    u64 slice = LOAD(board->slice);
    if (slice != self.slice || self.pid != process->pid)
        begin_slice(slice);
    /* Threads' variables lie in different pages, which spreads them over the shards. */
    ADD(board->shards[((u64)&self / PAGE_BYTES + self.pid) % SHARDS].calls, 1);
    if (self.is_timed) {
        self.totals.calls++;
        if (adds_calls())
            add_padded_call(side_of(slice));
    }
    self.is_inside = 0;
}

/* No wrapped function takes more than seven arguments, and each is an integer or a pointer, so one
 * type serves for all. */
typedef long function(long, long, long, long, long, long, long);

static inline long call_libc(function **real, const char *name, long a, long b, long c, long d,
                             long e, long f, long g) {
    if (!*real)
        *real = dlsym(RTLD_NEXT, name);
    if (!*real) {
        *__errno_location() = ENOSYS;
        return -1;
    }
    long result = (*real)(a, b, c, d, e, f, g);
    after_call();
    return result;
}

#define WRAP(name)                                                                                \
    static function *real_##name;                                                                 \
    long name(long a, long b, long c, long d, long e, long f, long g) {                           \
        return call_libc(&real_##name, #name, a, b, c, d, e, f, g);                               \
    }

#define WRAP_MMAP(name)                                                                           \
    static function *real_##name;                                                                 \
    long name(long at, long bytes, long protection, long flags, long file, long offset) {         \
        long address = call_libc(&real_##name, #name, at, bytes, protection, flags, file, offset, 0); \
        if (board && board->advise_huge && address != -1 && (flags & MAP_ANONYMOUS))              \
            raw(__NR_madvise, address, bytes, MADV_HUGEPAGE, 0, 0);                               \
        return address;                                                                           \
    }

/* Each of these makes exactly one syscall. */
#define EACH_WRAPPED(DO)                                                                          \
    DO(read) DO(write) DO(readv) DO(writev) DO(pread) DO(pread64) DO(pwrite) DO(pwrite64)         \
    DO(preadv) DO(preadv64) DO(pwritev) DO(pwritev64) DO(__read_chk) DO(__pread_chk)              \
    DO(__pread64_chk) DO(lseek) DO(lseek64) DO(sendfile) DO(sendfile64) DO(splice)                \
    DO(copy_file_range) DO(fsync) DO(fdatasync) DO(ftruncate) DO(ftruncate64) DO(posix_fadvise)   \
    DO(posix_fadvise64) DO(open) DO(open64) DO(openat) DO(openat64) DO(__open_2) DO(__open64_2)   \
    DO(__openat_2) DO(__openat64_2) DO(creat) DO(close) DO(closedir) DO(dup) DO(dup2) DO(pipe)    \
    DO(pipe2) DO(fcntl) DO(fcntl64) DO(ioctl) DO(flock) DO(stat) DO(stat64) DO(lstat) DO(lstat64) \
    DO(fstat) DO(fstat64) DO(fstatat) DO(fstatat64) DO(statx) DO(fstatfs) DO(fstatfs64)           \
    DO(access) DO(faccessat) DO(readlink) DO(readlinkat) DO(getcwd) DO(chdir) DO(fchdir)          \
    DO(unlink) DO(unlinkat) DO(rename) DO(renameat) DO(mkdir) DO(mkdirat) DO(rmdir) DO(chmod)     \
    DO(fchmod) DO(fchown) DO(utimensat) DO(futimens) DO(getxattr) DO(lgetxattr) DO(fgetxattr)     \
    DO(getdents64) DO(socket) DO(connect) DO(accept) DO(accept4) DO(shutdown) DO(send) DO(sendto) \
    DO(sendmsg) DO(sendmmsg) DO(recv) DO(recvfrom) DO(recvmsg) DO(recvmmsg) DO(__recv_chk)        \
    DO(__recvfrom_chk) DO(getsockopt) DO(setsockopt) DO(getsockname) DO(getpeername) DO(poll)     \
    DO(ppoll) DO(__poll_chk) DO(select) DO(pselect) DO(epoll_wait) DO(epoll_pwait) DO(epoll_ctl)  \
    DO(nanosleep) DO(clock_nanosleep) DO(usleep) DO(sched_yield) DO(munmap) DO(mprotect)          \
    DO(madvise) DO(getpid) DO(getppid) DO(getuid) DO(geteuid) DO(getrusage) DO(getrandom)         \
    DO(times) DO(sigprocmask) DO(pthread_sigmask) DO(setitimer) DO(waitpid) DO(syscall)

EACH_WRAPPED(WRAP)
WRAP_MMAP(mmap)
WRAP_MMAP(mmap64)

__attribute__((constructor)) static void find_board(void) {
    /* Looking a name up takes a lock, which a signal handler or a forked child must not wait for. */
#define LOOK_UP(name) real_##name = dlsym(RTLD_NEXT, #name);
    EACH_WRAPPED(LOOK_UP)
    const char *path = getenv("KPTITOP_TRIAL_BOARD");
    long file = path ? raw(__NR_openat, AT_FDCWD, (long)path, O_RDWR_CLOEXEC, 0, 0) : -1;
    if (file < 0)
        return;
    process = map(PAGE_BYTES, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (process) {
        raw(__NR_madvise, (long)process, PAGE_BYTES, MADV_WIPEONFORK, 0, 0);
        board = map(sizeof *board, MAP_SHARED, file);
    }
    raw(__NR_close, file, 0, 0, 0, 0);
    if (board)
        ADD(board->loaded, 1);
}

__attribute__((destructor)) static void leave(void) {
    if (board)
        hand_in_totals();
}

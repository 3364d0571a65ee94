// SPDX-License-Identifier: MIT
// kptitop's probe: syscalls by process, and CPU time, switches and faults by process.
// It uses raw tracepoints alone, so it needs no kernel headers, BTF or tracefs, and the one
// object serves x86-64 and arm64. src/collect/bpf/layout.rs mirrors the structs.
// Rebuild with assets/build-probe.sh.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

static void *(*map_lookup)(void *map, const void *key) = (void *)1;
static long (*map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*map_delete)(void *map, const void *key) = (void *)3;
static u64 (*now_ns)(void) = (void *)5;
static u32 (*this_cpu)(void) = (void *)8;
static u64 (*pid_and_tid)(void) = (void *)14;
static long (*task_name)(void *name, u32 size) = (void *)16;
static u64 (*task_address)(void) = (void *)35;
// Its successor, helper 55, is refused to raw tracepoints by Debian's 6.12.
static long (*read_counter)(void *map, u64 index) = (void *)22;
// The loader turns these two into failures where the kernel lacks or forbids them.
static long (*read_kernel)(void *to, u32 size, u64 from) = (void *)4;
static long (*namespace_pid)(u64 device, u64 inode, void *ids, u32 size) = (void *)120;

enum { HASH = 1, ARRAY = 2, PERF_EVENT_ARRAY = 4, PERCPU_ARRAY = 6, LRU_HASH = 9 };
enum { SLICE = 1, ODD_ROUND = 2 };
enum { COMPAT = 1, NEWBORN = 2, EXECED = 4, EXITED = 8 };
#define ONLY_IF_NEW 1
#define CURRENT_CPU 0xffffffffULL
#define CLONE_THREAD 0x10000
#define SHORTEST_TIMER_SLICE_NS 900000
#define SLOT_BITS 5
#define CALLS_PER_CHALLENGE 256

// With the CPU in the key, no two CPUs write one entry, and memory does not grow as CPUs x keys.
// The generation changes at exec and exit, which keeps a reused pid or a new ABI apart. A round
// lasts from one read to the next; its mark tells the reader what came while it was reading.
struct key {
	u32 pid;
	int number;
	u16 cpu;
	u8 generation;
	u8 marks;
};

// Padded so that the cache lines of the counts hold nothing of a neighbour's.
struct entry {
	u64 count; // calls, or for a slice, switches
	u64 cpu_ns;
	u64 watched_ns;
	u64 watched_switches;
	u64 faults;
	u64 created_ns;
	u64 named_ns; // 0 unless the name is the main thread's
	char name[16];
	u32 parent;
	u32 local_pid;
	u32 flags;
	u32 padding[3];
};

// A CPU's most frequent syscalls are counted in slots, which spares them the hash map. Rounds
// use two banks in turn, so that one can be read at rest.
struct slot {
	struct key key;
	u32 round;
	struct entry entry;
};

struct bank {
	struct slot slots[1 << SLOT_BITS];
};

struct cpu_state {
	u64 calls;
	u64 dropped_calls;
	u64 dropped_slices;
	u64 hook_work; // in syscall probes' worth
	u64 inserts;
	u64 slice_start_ns;
	u64 watched_at_start_ns;
	u64 faults_at_start;
	u64 closing;
};

struct control {
	// A clock that runs only inside windows. Odd: running, and this much behind now_ns().
	// Even: stopped at this reading. It is one word so that it changes at once.
	u64 window_clock;
	u64 round;
	u64 switches_only_in_windows;
	u64 namespace_device;
	u64 namespace_inode;
	// A task is 32-bit if the saved register at this offset, masked, has this value.
	u64 compat_offset;
	u64 compat_mask;
	u64 compat_value;
};

struct map { u32 type, key_size, value_size, max_entries, flags; };

// The loader sizes the two that have no size here.
struct map SECTION("maps") entries = { HASH, sizeof(struct key), sizeof(struct entry) };
struct map SECTION("maps") fault_counters = { PERF_EVENT_ARRAY, 4, 4 };
struct map SECTION("maps") cpu_states = { PERCPU_ARRAY, 4, sizeof(struct cpu_state), 1 };
struct map SECTION("maps") banks = { PERCPU_ARRAY, 4, sizeof(struct bank), 2 };
struct map SECTION("maps") controls = { ARRAY, 4, sizeof(struct control), 1 };
struct map SECTION("maps") generations = { ARRAY, 4, 65536, 1 };
struct map SECTION("maps") parents = { LRU_HASH, 8, 4, 8192 };

INLINE void *only(struct map *array)
{
	u32 zero = 0;
	return map_lookup(array, &zero);
}

INLINE u8 *generation_of(u32 pid)
{
	u8 *all = only(&generations);
	return all ? all + (pid & 0xffff) : 0;
}

INLINE u8 current_generation(u32 pid)
{
	u8 *generation = generation_of(pid);
	return generation ? *generation : 0;
}

// The process's pid in kptitop's PID namespace, or 0.
INLINE u32 local_pid(struct control *control)
{
	u32 ids[2] = {};
	namespace_pid(control->namespace_device, control->namespace_inode, ids, sizeof ids);
	return ids[1];
}

INLINE void introduce(struct entry *entry, u64 ids)
{
	task_name(entry->name, sizeof entry->name);
	if ((u32)ids != ids >> 32)
		return;
	entry->named_ns = now_ns();
	u64 task = task_address();
	u32 *parent = map_lookup(&parents, &task);
	if (parent) {
		entry->parent = *parent;
		entry->flags |= NEWBORN;
		map_delete(&parents, &task);
	}
}

INLINE void begin(struct entry *entry, u64 ids, struct control *control)
{
	*entry = (struct entry){ .created_ns = now_ns(), .local_pid = local_pid(control) };
	introduce(entry, ids);
}

INLINE struct entry *insert(struct key *key, u64 ids, struct cpu_state *state, struct control *control)
{
	struct entry fresh;
	begin(&fresh, ids, control);
	map_update(&entries, key, &fresh, ONLY_IF_NEW);
	state->inserts++;
	return map_lookup(&entries, key);
}

// Moves a slot's count to the hash map, once its process has ended or another syscall is more frequent.
INLINE void vacate(struct slot *slot, struct cpu_state *state)
{
	// Linux 4.17 takes keys and values only from the stack.
	struct slot moved = *slot;
	if (map_update(&entries, &moved.key, &moved.entry, ONLY_IF_NEW) == 0) {
		slot->round = 0;
		state->inserts++;
	}
}

SECTION("raw_tp/sys_enter") int on_syscall(u64 *arguments)
{
	struct control *control = only(&controls);
	struct cpu_state *state = only(&cpu_states);
	if (!control || !state || !(control->window_clock & 1))
		return 0;
	u32 round = control->round, side = round & 1;
	struct bank *bank = map_lookup(&banks, &side);
	if (!bank)
		return 0;
	state->calls++;
	u64 ids = pid_and_tid();
	u32 pid = ids >> 32;
	int number = arguments[1];
	u8 generation = current_generation(pid);
	struct slot *slot = &bank->slots[(pid * 31 + number) * 0x61c88647 >> (32 - SLOT_BITS)];
	// Keeps the compiler from spilling the index, whose bounds verifiers before 5.10 would forget.
	asm volatile("" : "+r"(slot));
	if (slot->round == round && slot->key.pid == pid && slot->key.number == number &&
	    slot->key.generation == generation) {
		slot->entry.count++;
		return 0;
	}
	struct key key = { pid, number, this_cpu(), generation, side * ODD_ROUND };
	struct entry *entry = slot->round == round ? map_lookup(&entries, &key) : 0;
	if (!entry && slot->round == round && slot->key.generation != current_generation(slot->key.pid))
		vacate(slot, state);
	if (slot->round != round) {
		slot->round = round;
		slot->key = key;
		entry = &slot->entry;
		begin(entry, ids, control);
	} else if (!entry && !(entry = insert(&key, ids, state, control))) {
		state->dropped_calls++;
		return 0;
	}
	if (entry->count++ == 0) {
		u64 saved = 0;
		read_kernel(&saved, sizeof saved, arguments[0] + control->compat_offset);
		if ((saved & control->compat_mask) == control->compat_value)
			entry->flags |= COMPAT;
	} else if (entry->count % CALLS_PER_CHALLENGE == 0 && entry->count > 2 * slot->entry.count) {
		vacate(slot, state);
	}
	return 0;
}

// Gives the running process the time and faults since this CPU's last slice ended.
INLINE void close_slice(u64 shortest_ns, u64 switches, u32 event)
{
	struct control *control = only(&controls);
	struct cpu_state *state = only(&cpu_states);
	// A timer can interrupt the exec and exit hooks.
	if (!control || !state || state->closing)
		return;
	state->hook_work++;
	if (switches && control->switches_only_in_windows && !(control->window_clock & 1))
		return;
	u64 now = now_ns(), start = state->slice_start_ns;
	if (now - start < shortest_ns)
		return;
	*(volatile u64 *)&state->closing = 1;
	u64 clock = control->window_clock;
	u64 watched = clock & 1 ? now - clock : clock;
	long long watched_ns = watched - state->watched_at_start_ns;
	state->slice_start_ns = now;
	state->watched_at_start_ns = watched;
	u64 ids = pid_and_tid();
	if (ids) {
		state->hook_work += 2;
		// A counter that failed reads as negative, and one that was opened anew starts again.
		long counter = read_counter(&fault_counters, CURRENT_CPU);
		u64 total = counter > 0 ? counter : 0;
		u64 faults = total >= state->faults_at_start ? total - state->faults_at_start : 0;
		state->faults_at_start = total;
		u8 marks = SLICE | (control->round & 1) * ODD_ROUND;
		struct key key = { ids >> 32, 0, this_cpu(), current_generation(ids >> 32), marks };
		struct entry *entry = map_lookup(&entries, &key);
		if (!entry)
			entry = insert(&key, ids, state, control);
		else if (event)
			introduce(entry, ids);
		if (!entry) {
			state->dropped_slices++;
		} else if (start) {
			entry->count += switches;
			entry->cpu_ns += now - start;
			entry->watched_ns += watched_ns > 0 ? watched_ns : 0;
			entry->watched_switches += clock & 1 ? switches : 0;
			entry->faults += faults;
			entry->flags |= event;
		}
	}
	*(volatile u64 *)&state->closing = 0;
}

INLINE void end_generation(u32 event)
{
	u64 ids = pid_and_tid();
	if ((u32)ids != ids >> 32)
		return;
	// Exec is noted in the new generation and exit in the old: each where the name belongs.
	if (event == EXITED)
		close_slice(0, 0, event);
	u8 *generation = generation_of(ids >> 32);
	if (generation)
		++*generation;
	if (event == EXECED)
		close_slice(0, 0, event);
}

SECTION("raw_tp/sched_switch") int on_switch(void *arguments)
{
	close_slice(0, 1, 0);
	return 0;
}

// The scheduler's tick is a timer, so a process that never leaves its CPU is still seen.
SECTION("raw_tp/hrtimer_expire_entry") int on_timer(void *arguments)
{
	close_slice(SHORTEST_TIMER_SLICE_NS, 0, 0);
	return 0;
}

SECTION("raw_tp/sched_process_exec") int on_exec(void *arguments)
{
	end_generation(EXECED);
	return 0;
}

SECTION("raw_tp/sched_process_exit") int on_exit(void *arguments)
{
	end_generation(EXITED);
	return 0;
}

// A child's pid can't be read without kernel types, so its parent waits under its task's address.
SECTION("raw_tp/task_newtask") int on_fork(u64 *arguments)
{
	struct control *control = only(&controls);
	u64 child = arguments[0];
	if (!control || arguments[1] & CLONE_THREAD)
		return 0;
	u32 parent = local_pid(control);
	if (!parent)
		parent = pid_and_tid() >> 32;
	map_update(&parents, &child, &parent, 0);
	return 0;
}

// The kernel offers its tracing helpers only to programs that allow the GPL.
char SECTION("license") probe_license[] = "Dual MIT/GPL";

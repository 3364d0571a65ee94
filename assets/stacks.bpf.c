// SPDX-License-Identifier: MIT
// kptitop's stack probe. It picks events at random, keeps those of the wanted processes, and hands
// each to a perf buffer, whose settings make the kernel add the user registers and stack.
// Like the counting probe it needs no kernel headers, BTF or tracefs, and serves x86-64 and arm64.
// src/stacks/kernel/layout.rs mirrors the structs. Rebuild with assets/build-probe.sh.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

static void *(*map_lookup)(void *map, const void *key) = (void *)1;
static long (*map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*map_delete)(void *map, const void *key) = (void *)3;
static long (*read_kernel)(void *to, u32 size, u64 from) = (void *)4;
static u64 (*now_ns)(void) = (void *)5;
static u32 (*random_u32)(void) = (void *)7;
static u64 (*pid_and_tid)(void) = (void *)14;
static long (*output)(void *context, void *map, u64 flags, void *data, u64 size) = (void *)25;
static u64 (*task_address)(void) = (void *)35;
static long (*task_is_under)(void *cgroups, u32 index) = (void *)37;
static long (*read_text)(void *to, u32 size, u64 from) = (void *)45;
// The loader turns this into a failure in the host's PID namespace, and where the kernel lacks it.
static long (*namespace_pid)(u64 device, u64 inode, void *ids, u32 size) = (void *)120;

enum { HASH = 1, ARRAY = 2, PERF_EVENT_ARRAY = 4, PERCPU_ARRAY = 6, CGROUP_ARRAY = 8 };
enum { EVERYONE, LISTED_PIDS, CGROUP, FAMILY };
#define CURRENT_CPU 0xffffffffULL
#define ANY_SYSCALL -1
#define SYSCALL_LIMIT 1024

struct control {
	// One event in this many is sampled. It is 0 outside windows.
	u64 gap;
	// Past about this many samples in a window on one CPU, the gap there widens.
	u64 quota;
	u64 window;
	u64 scope;
	u64 own_pid;
	u64 namespace_device;
	u64 namespace_inode;
	long long only_syscall;
	// Where the saved registers keep these.
	u64 number_offset;
	u64 argument_offsets[2];
	// A task is 32-bit if the saved register at this offset, masked, has this value.
	u64 compat_offset;
	u64 compat_mask;
	u64 compat_value;
	// For each syscall, which argument is a path, counted from 1. No other memory is read.
	u8 path_argument[SYSCALL_LIMIT];
};

struct cpu_state {
	u64 events_in_windows;
	u64 samples;
	u64 sampling_ns;
	u64 dropped;
	u64 dropped_weight;
	u64 window;
	u64 weight_in_window;
	u64 widened_gap;
};

struct note {
	u64 weight;
	long long result;
	u64 arguments[2];
	int number;
	u32 is_compat;
	char path[256];
};

struct map { u32 type, key_size, value_size, max_entries, flags; };

// The loader sizes the three that have no size here.
struct map SECTION("maps") rings = { PERF_EVENT_ARRAY, 4, 4 };
struct map SECTION("maps") pids = { HASH, 4, 4 };
struct map SECTION("maps") family = { HASH, 8, 4 };
struct map SECTION("maps") cgroups = { CGROUP_ARRAY, 4, 4, 1 };
struct map SECTION("maps") controls = { ARRAY, 4, sizeof(struct control), 1 };
struct map SECTION("maps") cpu_states = { PERCPU_ARRAY, 4, sizeof(struct cpu_state), 1 };

INLINE void *only(struct map *array)
{
	u32 zero = 0;
	return map_lookup(array, &zero);
}

// The process's pid as kptitop numbers it, or 0 if it is in another PID namespace than kptitop's own.
INLINE u32 local_pid(struct control *control)
{
	if (!control->namespace_inode)
		return pid_and_tid() >> 32;
	u32 ids[2] = {};
	namespace_pid(control->namespace_device, control->namespace_inode, ids, sizeof ids);
	return ids[1];
}

INLINE int is_wanted(struct control *control)
{
	u32 pid = local_pid(control);
	if (pid == control->own_pid || !pid_and_tid())
		return 0;
	// A process in a nested namespace has no pid here, so the reader decides.
	if (control->scope == LISTED_PIDS)
		return !pid || map_lookup(&pids, &pid);
	if (control->scope == CGROUP)
		return task_is_under(&cgroups, 0) == 1;
	if (control->scope == FAMILY) {
		u64 task = task_address();
		return map_lookup(&family, &task) != 0;
	}
	return 1;
}

// Returns how many events this one stands for, or 0 if it is not picked. Each event is drawn
// alone, so no loop can fall in step with the sampling.
INLINE u64 draw(struct control *control, struct cpu_state *state)
{
	u32 random = random_u32();
	u64 gap = control->gap;
	if (!gap)
		return 0;
	state->events_in_windows++;
	if (state->window != control->window) {
		state->window = control->window;
		state->weight_in_window = 0;
		state->widened_gap = 0;
	}
	if (state->widened_gap > gap)
		gap = state->widened_gap;
	return random * gap >> 32 == 0 && is_wanted(control) ? gap : 0;
}

INLINE void send(void *context, struct control *control, struct cpu_state *state, struct note *note, u64 start_ns)
{
	if (output(context, &rings, CURRENT_CPU, note, sizeof *note) == 0) {
		state->samples++;
	} else {
		state->dropped++;
		state->dropped_weight += note->weight;
	}
	// A burst then costs samples in proportion to the logarithm of its size.
	state->weight_in_window += note->weight;
	state->widened_gap = state->weight_in_window / control->quota;
	state->sampling_ns += now_ns() - start_ns;
}

// At the exit the result is known, a call that seccomp refused is seen, and a call that slept
// through the start of the window counts like any other.
SECTION("raw_tp/sys_exit") int on_syscall(u64 *context)
{
	struct control *control = only(&controls);
	struct cpu_state *state = only(&cpu_states);
	if (!control || !state)
		return 0;
	u64 weight = draw(control, state);
	if (!weight)
		return 0;
	u64 registers = context[0];
	int number = -1;
	read_kernel(&number, sizeof number, registers + control->number_offset);
	if (control->only_syscall != ANY_SYSCALL && control->only_syscall != number)
		return 0;
	u64 start_ns = now_ns();
	struct note note = { .weight = weight, .result = context[1], .number = number };
	u64 mode = 0;
	read_kernel(&mode, sizeof mode, registers + control->compat_offset);
	note.is_compat = (mode & control->compat_mask) == control->compat_value;
	if (!note.is_compat) {
		read_kernel(&note.arguments[0], 8, registers + control->argument_offsets[0]);
		read_kernel(&note.arguments[1], 8, registers + control->argument_offsets[1]);
		u64 index = (u32)number;
		// Keeps the compiler from testing a copy, whose bounds older verifiers would not follow.
		asm volatile("" : "+r"(index));
		u8 which = index < SYSCALL_LIMIT ? control->path_argument[index] : 0;
		if (which == 1)
			read_text(note.path, sizeof note.path, note.arguments[0]);
		else if (which == 2)
			read_text(note.path, sizeof note.path, note.arguments[1]);
	}
	send(context, control, state, &note, start_ns);
	return 0;
}

INLINE int sample_plainly(void *context)
{
	struct control *control = only(&controls);
	struct cpu_state *state = only(&cpu_states);
	if (!control || !state)
		return 0;
	u64 weight = draw(control, state);
	if (weight) {
		struct note note = { .weight = weight };
		send(context, control, state, &note, now_ns());
	}
	return 0;
}

SECTION("raw_tp/sched_switch") int on_switch(void *context)
{
	return sample_plainly(context);
}

// For the clock and for page faults.
SECTION("perf_event") int on_event(void *context)
{
	return sample_plainly(context);
}

// A command's family is every task that descends from kptitop. A child's pid can't be read without
// kernel types, so tasks go by their addresses.
SECTION("raw_tp/task_newtask") int on_fork(u64 *context)
{
	struct control *control = only(&controls);
	u64 parent = task_address(), child = context[0];
	u32 present = 1;
	if (control && (local_pid(control) == control->own_pid || map_lookup(&family, &parent)))
		map_update(&family, &child, &present, 0);
	else
		map_delete(&family, &child);
	return 0;
}

SECTION("raw_tp/sched_process_exit") int on_exit(void *context)
{
	u64 task = task_address();
	map_delete(&family, &task);
	return 0;
}

// The kernel offers its tracing helpers only to programs that allow the GPL.
char SECTION("license") probe_license[] = "Dual MIT/GPL";

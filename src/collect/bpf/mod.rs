//! The BPF source: exact counts by process and syscall, and hooks that tell which processes ran.

mod layout;
mod load;

use std::os::fd::{OwnedFd, RawFd};

use bytemuck::Zeroable;

use super::ledger::{Ledger, Tally};
use super::tap::{Activity, SwitchHook, Tap};
use crate::model::reason::{Reason, SystemFile};
use crate::model::syscall::{Abi, SyscallCount, SyscallId, combine_calls};
use crate::sources::procfs::pid_files::PidView;
use crate::sys::bpf::{attach_raw_tracepoint, possible_cpus};
use crate::sys::process::monotonic_time;
use crate::text::human::text_from_bytes;
use layout::{Control, CpuState, Entry, Key};
use load::{Maps, Programs, refused};

/// Where the saved registers tell a 32-bit task: the code segment on x86-64, PSTATE on arm64.
const COMPAT_TEST: (u64, u64, u64) = if cfg!(target_arch = "aarch64") {
    (264, 0x10, 0x10)
} else {
    (136, 0xffff, 0x23)
};
pub const NATIVE_ABI: Abi = if cfg!(target_arch = "aarch64") {
    Abi::Aarch64
} else {
    Abi::X86_64
};
const COMPAT_ABI: Abi = if cfg!(target_arch = "aarch64") {
    Abi::Arm
} else {
    Abi::X86
};

pub struct BpfTap {
    maps: Maps,
    programs: Programs,
    cpus: Vec<u32>,
    control: Control,
    syscall_link: Option<OwnedFd>,
    switch_link: Option<OwnedFd>,
    _standing_links: [OwnedFd; 4],
    hooks_trusted: bool,
    /// Each CPU's state when the entries were last drained.
    drained: Vec<CpuState>,
    /// Entries of this round that the last read took out of the hash map.
    taken_early: Vec<(Key, Entry)>,
}

impl BpfTap {
    pub fn open(view: PidView, fault_counters: &[(u32, RawFd)]) -> Result<Self, Reason> {
        let cpus = possible_cpus()
            .map_err(|error| Reason::unreadable(SystemFile::PossibleCpus, &error))?;
        let (maps, programs) = load::load(&cpus, view.namespace.is_some())?;
        let (namespace_device, namespace_inode) = view.namespace.unwrap_or_default();
        let (compat_offset, compat_mask, compat_value) = COMPAT_TEST;
        // Round 0 would match the slots that were never used.
        let control = Control {
            round: 1,
            namespace_device,
            namespace_inode,
            compat_offset,
            compat_mask,
            compat_value,
            ..Control::zeroed()
        };
        maps.controls.set(&0, &control).map_err(refused)?;
        for (cpu, fd) in fault_counters {
            maps.fault_counters.set(cpu, fd).map_err(refused)?;
        }
        let attach =
            |tracepoint, program| attach_raw_tracepoint(tracepoint, program).map_err(refused);
        Ok(Self {
            switch_link: Some(attach(c"sched_switch", &programs.on_switch)?),
            _standing_links: [
                attach(c"hrtimer_expire_entry", &programs.on_timer)?,
                attach(c"sched_process_exec", &programs.on_exec)?,
                attach(c"sched_process_exit", &programs.on_exit)?,
                attach(c"task_newtask", &programs.on_fork)?,
            ],
            syscall_link: None,
            hooks_trusted: true,
            drained: vec![CpuState::zeroed(); cpus.len()],
            taken_early: Vec::new(),
            maps,
            programs,
            cpus,
            control,
        })
    }

    fn run_window_clock(&mut self, running: bool) {
        let clock = self.control.window_clock;
        if running != (clock & 1 == 1) {
            let flipped = (monotonic_time().as_nanos() as u64).wrapping_sub(clock);
            self.control.window_clock = flipped & !1 | u64::from(running);
            self.publish_control();
        }
    }

    fn publish_control(&self) {
        // Updating an array that exists can't fail.
        let _ = self.maps.controls.set(&0, &self.control);
    }

    /// Starts a new round, and takes what the last one's slots and the hash map hold.
    fn take_entries(&mut self) -> Vec<(Key, Entry)> {
        let ended = self.control.round as u32;
        self.control.round += 1;
        self.publish_control();
        let mut entries = std::mem::take(&mut self.taken_early);
        // Keeping the new round's entries for later puts a process's birth before its other news.
        // Whatever a failed read leaves in the map is taken by the next.
        let _ = self.maps.entries.drain(|key, entry| {
            let has_ended = (key.marks & layout::ODD_ROUND != 0) == (ended & 1 == 1);
            if has_ended {
                &mut entries
            } else {
                &mut self.taken_early
            }
            .push((*key, *entry));
        });
        // Read last, so that a call that was being counted as the round ended is in.
        let banks = self.maps.banks.get(ended & 1).unwrap_or_default();
        let slots = banks
            .iter()
            .flat_map(|bank| &bank.0)
            .filter(|slot| slot.round == ended);
        entries.extend(slots.map(|slot| (slot.key, slot.entry)));
        entries
    }

    fn cpu_states(&self) -> Vec<CpuState> {
        self.maps
            .cpu_states
            .get(0)
            .unwrap_or_else(|_| self.drained.clone())
    }

    fn enter(&self, tally: &mut Tally, key: &Key, entry: &Entry) {
        tally.local_pid = tally
            .local_pid
            .or((entry.local_pid != 0).then_some(entry.local_pid));
        tally.execed |= entry.flags & layout::EXECED != 0;
        tally.exited |= entry.flags & layout::EXITED != 0;
        if entry.flags & layout::NEWBORN != 0 {
            tally.parent = Some(entry.parent);
        }
        if key.marks & layout::SLICE == 0 {
            let abi = if entry.flags & layout::COMPAT != 0 {
                COMPAT_ABI
            } else {
                NATIVE_ABI
            };
            let count = SyscallCount {
                id: SyscallId {
                    abi,
                    number: key.number,
                },
                calls: entry.count,
            };
            return tally.on_cpu(key.cpu.into()).syscalls.push(count);
        }
        tally.watched_ns += entry.watched_ns.min(entry.cpu_ns);
        tally.watched_switches += entry.watched_switches;
        let share = tally.on_cpu(key.cpu.into());
        share.cpu_ns += entry.cpu_ns;
        share.switches += entry.count;
        share.faults += entry.faults;
        if self.hooks_trusted {
            tally.settled.cpu_ns += entry.cpu_ns;
            tally.settled.switches += entry.count;
            tally.settled.faults += entry.faults;
        }
    }

    /// Enters the entries of one pid between two of its execs or exits.
    fn enter_generation(&self, ledger: &mut Ledger, entries: &[(Key, Entry)]) {
        let Some((key, named)) = entries.iter().max_by_key(|(_, entry)| entry.named_ns) else {
            return;
        };
        let name = text_from_bytes(
            named
                .name
                .split(|byte| *byte == 0)
                .next()
                .unwrap_or_default(),
        );
        let is_newborn = entries
            .iter()
            .any(|(_, entry)| entry.flags & layout::NEWBORN != 0);
        // A process runs on a little after its exit hook; that is still the same process.
        let is_renamed =
            |tally: &Tally| named.named_ns > tally.named_ns && tally.name.as_ref() != Some(&name);
        let tally = ledger.process_unless(key.pid, |tally| {
            tally.exited && (is_newborn || is_renamed(tally))
        });
        if tally.name.is_none() || named.named_ns > tally.named_ns {
            (tally.name, tally.named_ns) = (Some(name), named.named_ns);
        }
        entries
            .iter()
            .for_each(|(key, entry)| self.enter(tally, key, entry));
        tally
            .shares
            .iter_mut()
            .for_each(|share| keep_most_frequent(&mut share.syscalls));
    }
}

/// A process can call any of four billion numbers. Past more than any table has, the rarest are
/// counted as unknown, which bounds the memory that one process can cost.
fn keep_most_frequent(counts: &mut Vec<SyscallCount>) {
    const MOST_SYSCALLS: usize = 600;
    combine_calls(counts);
    if counts.len() > MOST_SYSCALLS {
        counts.sort_by_key(|count| std::cmp::Reverse(count.calls));
        counts[MOST_SYSCALLS..]
            .iter_mut()
            .for_each(|count| count.id = SyscallId::UNKNOWN);
        combine_calls(counts);
        counts.shrink_to_fit();
    }
}

impl Tap for BpfTap {
    fn attach(&mut self) -> Result<(), Reason> {
        self.syscall_link =
            Some(attach_raw_tracepoint(c"sys_enter", &self.programs.on_syscall).map_err(refused)?);
        self.run_window_clock(true);
        Ok(())
    }

    fn detach(&mut self, _: &mut Ledger) {
        self.run_window_clock(false);
        self.syscall_link = None;
    }

    fn activity(&mut self, ledger: &mut Ledger) -> Vec<Activity> {
        let states = self.cpu_states();
        let inserts: u64 = states
            .iter()
            .zip(&self.drained)
            .map(|(now, then)| now.inserts.wrapping_sub(then.inserts))
            .sum();
        if inserts > u64::from(load::entry_capacity(self.cpus.len()) / 4) {
            self.drain(ledger);
        }
        states
            .iter()
            .map(|state| Activity {
                calls: state.calls,
                hook_work: state.hook_work,
            })
            .collect()
    }

    fn drain(&mut self, ledger: &mut Ledger) {
        let states = self.cpu_states();
        let mut entries = self.take_entries();
        entries.sort_unstable_by_key(|(key, _)| (key.pid, key.generation));
        let mut generations: Vec<_> = entries
            .chunk_by(|(a, _), (b, _)| (a.pid, a.generation) == (b.pid, b.generation))
            .collect();
        generations
            .sort_by_cached_key(|entries| entries.iter().map(|(_, entry)| entry.created_ns).min());
        generations
            .into_iter()
            .for_each(|entries| self.enter_generation(ledger, entries));
        for ((now, then), &cpu) in states.iter().zip(&self.drained).zip(&self.cpus) {
            let calls = now.dropped_calls.wrapping_sub(then.dropped_calls);
            ledger.dropped += calls + now.dropped_slices.wrapping_sub(then.dropped_slices);
            if calls > 0 {
                ledger
                    .process(Ledger::UNATTRIBUTED)
                    .on_cpu(cpu)
                    .syscalls
                    .push(SyscallCount {
                        id: SyscallId::UNKNOWN,
                        calls,
                    });
            }
        }
        self.drained = states;
    }

    fn follow_cpus(&mut self, _: &[u32], fault_counters: &[(u32, RawFd)], _: &mut Ledger) {
        fault_counters
            .iter()
            .for_each(|(cpu, fd)| drop(self.maps.fault_counters.set(cpu, fd)));
    }

    fn has_hooks(&self) -> bool {
        true
    }

    fn trust_hooks(&mut self, trusted: bool) {
        self.hooks_trusted = trusted;
    }

    fn hook_switches(&mut self, when: SwitchHook) {
        let only_in_windows = u64::from(when != SwitchHook::Always);
        if std::mem::replace(&mut self.control.switches_only_in_windows, only_in_windows)
            != only_in_windows
        {
            self.publish_control();
        }
        let attach = || attach_raw_tracepoint(c"sched_switch", &self.programs.on_switch).ok();
        self.switch_link = if when == SwitchHook::Off {
            None
        } else {
            self.switch_link.take().or_else(attach)
        };
    }
}

//! Advice on the taxes that are no mitigation, each with its evidence.

use super::{Advice, WORTH_CPU_PCT};
use crate::analysis::report::{Report, Tax, TaxEvidence, TaxKind, TaxPayer};
use crate::text::human::{count, percent, printable};

/// A tax that takes this much of a process's time comes before all other advice.
const GLARING_LOSS_PCT: f64 = 10.0;

/// The advice on glaring taxes, and that on the rest.
pub fn advise(report: &Report) -> (Vec<Advice>, Vec<Advice>) {
    let mut glaring = Vec::new();
    let mut rest = Vec::new();
    for tax in &report.taxes {
        match tax.payers.first() {
            Some(payer) if payer.cpu_pct.mid < WORTH_CPU_PCT => {}
            Some(payer) if payer.loss_pct >= GLARING_LOSS_PCT => glaring.push(advice(report, tax)),
            // A tracer is known by its name alone until samples show it.
            None if tax.kind == TaxKind::Tracer => {}
            _ => rest.push(advice(report, tax)),
        }
    }
    (glaring, rest)
}

/// Whether a process is under strace, or is that strace. Its calls and switches are then not its own.
pub fn is_in_a_trace(report: &Report, pid: u32) -> bool {
    let mut payers = report.taxes.iter().flat_map(|tax| &tax.payers);
    payers.any(|payer| match payer.evidence {
        TaxEvidence::Stopped { tracer_pid, .. } => pid == payer.pid || pid == tracer_pid,
        TaxEvidence::Sampled { .. } => false,
    })
}

/// What shows that the tax is there, and what shows its size.
pub fn tax_evidence(report: &Report, tax: &Tax) -> String {
    let mut sentences = Vec::new();
    match tax.kind {
        TaxKind::Audit => {
            let rules = report.burdens.audit_rules.unwrap_or(0);
            let plural = if rules == 1 { "" } else { "s" };
            sentences.push(format!(
                "The kernel has {rules} audit rule{plural} on syscalls."
            ));
        }
        TaxKind::Tracer => {
            let tracers = report.burdens.tracers.join(", ");
            sentences.push(format!(
                "Syscalls may be traced by {}.",
                printable(&tracers)
            ));
        }
        TaxKind::Ptrace | TaxKind::Seccomp => {}
    }
    sentences.extend(tax.payers.first().map(|it| payer_evidence(tax.kind, it)));
    sentences.join(" ")
}

fn payer_evidence(kind: TaxKind, payer: &TaxPayer) -> String {
    let who = format!("{} (pid {})", printable(&payer.name), payer.pid);
    match &payer.evidence {
        TaxEvidence::Stopped {
            tracer_pid,
            tracer,
            switches_per_s,
        } => format!(
            "{who} is traced by {} (pid {tracer_pid}), and is switched out {} times a second.",
            printable(tracer),
            count(*switches_per_s)
        ),
        TaxEvidence::Sampled { hits, samples } => {
            let place = match kind {
                TaxKind::Seccomp => "its seccomp filter",
                TaxKind::Audit => "the audit code",
                _ => "tracing code",
            };
            let pct = percent(payer.loss_pct);
            format!("{who} spends {pct}% of its time in {place} ({hits} of {samples} samples).")
        }
    }
}

fn advice(report: &Report, tax: &Tax) -> Advice {
    let payer = tax.payers.first();
    let name = payer.map_or("".into(), |payer| printable(&payer.name));
    let pid = payer.map_or(0, |payer| payer.pid);
    let (id, headline, cure, command) = match tax.kind {
        TaxKind::Ptrace => (
            "traced",
            match payer.map(|payer| &payer.evidence) {
                Some(TaxEvidence::Stopped { tracer, .. }) => {
                    format!("Detach {} from {name}", printable(tracer))
                }
                _ => "Detach the tracer".into(),
            },
            "Each traced call stops it twice. kptitop stacks shows its calls without stopping it.",
            format!("grep TracerPid /proc/{pid}/status"),
        ),
        TaxKind::Seccomp => (
            "long_seccomp_filter",
            format!("Speed up {name}'s seccomp filter"),
            "The same policy runs faster with the frequent calls first, or as a binary tree. From \
             Linux 5.11, a call that is allowed whatever its arguments skips the filter.",
            format!("grep Seccomp /proc/{pid}/status"),
        ),
        TaxKind::Audit => (
            "audit_rules",
            "Merge or narrow the audit rules".into(),
            "Each call is checked against each rule that names it. Join rules that share their \
             fields, and name syscalls with -S in place of all.",
            "auditctl -l".into(),
        ),
        TaxKind::Tracer => (
            "syscall_tracer",
            "Another program traces every syscall".into(),
            "Stop it if it was left running, or have it attach to single syscalls.",
            "bpftool link list".into(),
        ),
    };
    // Beside a what-if, a gain would be read as one too.
    let gain = tax.cpu_pct.filter(|_| !report.lead.is_what_if());
    Advice {
        id,
        headline,
        evidence: format!("{} {cure}", tax_evidence(report, tax)),
        command: Some(command),
        gain_cpu_pct: gain.map(|pct| pct.mid),
    }
}

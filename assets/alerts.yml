# It follows KPTI's share of CPU time and not the loss, so an idle host can't fire it.
groups:
  - name: kptitop
    rules:
      - alert: KptiCostHigh
        expr: rate(kptitop_kpti_seconds_total[5m]) / kptitop_cpus > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: KPTI takes an estimated {{ $value | humanizePercentage }} of {{ $labels.instance }}'s CPU time
          description: Run `sudo kptitop` on the host to see who pays and what would help.

rule_files: [../../assets/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'kptitop_kpti_seconds_total{instance="dear"}', values: 0+24x30 }
      - { series: 'kptitop_kpti_seconds_total{instance="cheap"}', values: 0+6x30 }
      - { series: 'kptitop_cpus{instance="dear"}', values: 4+0x30 }
      - { series: 'kptitop_cpus{instance="cheap"}', values: 4+0x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: KptiCostHigh
        exp_alerts:
          - exp_labels: { instance: dear, severity: warning }
            exp_annotations:
              summary: KPTI takes an estimated 10% of dear's CPU time
              description: Run `sudo kptitop` on the host to see who pays and what would help.

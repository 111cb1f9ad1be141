# Example alerts. A textfile outlives its run, so each rule on a leak asks for fresh figures.
groups:
  - name: leaktop
    rules:
      # By process, and averaged: a finding that is renamed, proven lost or missing from one sample must not
      # start the hour again. leaktop_site_leak_bytes_per_second says where the memory goes.
      - alert: MemoryLeak
        expr: |
          sum without (verdict) (avg_over_time(leaktop_leak_bytes_per_second[10m])) * 3600 > 1e6
          and time() - max_over_time(leaktop_update_time_seconds[10m]) < 300
          unless leaktop_target_up == 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.process }} grows by {{ $value | humanize }}B an hour"

      - alert: LeakExhaustsMemory
        expr: |
          last_over_time(leaktop_headroom_bytes[10m])
            / sum without (verdict) (avg_over_time(leaktop_leak_bytes_per_second[5m])) < 86400
          and time() - max_over_time(leaktop_update_time_seconds[10m]) < 300
          unless leaktop_target_up == 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.process }} runs out of memory in {{ $value | humanizeDuration }}"

      # Workers and jobs, which come and go, have the label pid.
      - alert: LeaktopTargetDown
        expr: leaktop_target_up{pid=""} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.process }} is not running"

      - alert: LeaktopStalled
        expr: |
          abs(time() - leaktop_update_time_seconds{pid=""}) > 300
          and (leaktop_running == 1 or leaktop_attached == 1)
          unless leaktop_target_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "leaktop no longer reports on {{ $labels.process }}, and did not end in order"

      # The server no longer answers, or the textfile has gone. It is forgotten after a day.
      - alert: LeaktopVanished
        expr: |
          group by (job, instance, textfile) (last_over_time(leaktop_update_time_seconds[1d]))
          unless group by (job, instance, textfile) (leaktop_update_time_seconds)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "leaktop's series from {{ $labels.instance }} have vanished"

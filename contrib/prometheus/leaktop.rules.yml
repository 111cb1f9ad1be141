# Example alerts. A textfile outlives its run, so each rule on a leak asks for fresh figures.
groups:
  - name: leaktop
    rules:
      - alert: MemoryLeak
        expr: |
          sum without (verdict) (leaktop_site_leak_bytes_per_second) * 3600 > 1e6
          and ignoring (kind, function, module) time() - leaktop_update_time_seconds < 300
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.process }} grows by {{ $value | humanize }}B an hour in {{ $labels.function }}"

      - alert: LeakExhaustsMemory
        expr: |
          leaktop_headroom_bytes / sum without (verdict) (leaktop_leak_bytes_per_second) < 86400
          and time() - leaktop_update_time_seconds < 300
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.process }} runs out of memory in {{ $value | humanizeDuration }}"

      - alert: LeaktopStalled
        expr: time() - leaktop_update_time_seconds > 300 and leaktop_attached == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "leaktop no longer reports on {{ $labels.process }}, and did not end in order"

# Alerts on the metrics of `gpuclaim status --prometheus gpuclaim.prom`, as node_exporter serves them.
groups:
  - name: gpuclaim
    rules:
      - alert: GpuUnhealthy
        expr: gpuclaim_gpu_unhealthy == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} is unhealthy, and gets no jobs"
          description: "`gpuclaim status` there has the cause and the remedy."

      - alert: GpuIdle
        expr: gpuclaim_gpu_claims * on (instance, index) group_left () gpuclaim_gpu_idle_seconds > 2 * 3600
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.user }} has left GPU {{ $labels.index }} of {{ $labels.instance }} idle for over two hours"
          description: "The job is {{ $labels.job_id }}. The setting idle_limit ends such jobs."

      - alert: GpuIntruder
        expr: '{__name__=~"gpuclaim_(gpu|slice)_intruders_by_user"} > 0'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.user }} is using GPU {{ $labels.index }} of {{ $labels.instance }} without having been given it"
          description: "`gpuclaim status` there names the process."

      # The second part fires if the timer has stopped, so that the other metrics are stale.
      - alert: GpuclaimDown
        expr: >-
          max by (instance) (gpuclaim_up == 0
          or time() - node_textfile_mtime_seconds{file=~"(.*/)?gpuclaim.prom"} > 15 * 60)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "gpuclaim on {{ $labels.instance }} cannot see its GPUs, or has stopped reporting"
          description: "Run `gpuclaim doctor` there, and check the timer that writes gpuclaim.prom."

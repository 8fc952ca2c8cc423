# Every router reports the whole mesh, so `without (instance)` leaves one alert however many are scraped.
groups:
  - name: afmesh
    rules:
      - alert: AfmeshShardHasNoHolder
        expr: max without (instance) (afmesh_shard_holders) == 0
        for: 10s
        labels: {severity: critical}
        annotations:
          summary: No FFN worker serves shard {{ $labels.shard }}, so no request can succeed.

      - alert: AfmeshShardHasOneHolder
        expr: max without (instance) (afmesh_shard_holders) == 1
        for: 1m
        labels: {severity: info} # a mesh without replicas is always so
        annotations:
          summary: One FFN worker serves shard {{ $labels.shard }}. If it dies, streams wait for its successor to load.

      - alert: AfmeshWorkerStalled
        # A worker that stays stalled ends itself after 25 s or more.
        expr: max without (instance) (afmesh_worker_stalled) == 1 or max without (instance) (afmesh_worker_up) == 0
        for: 10s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} makes no progress, or does not answer."

      - alert: AfmeshKvPressure
        expr: >-
          max without (instance) (
            afmesh_attention_kv_pages_used / afmesh_attention_kv_pages >= 0.8
            and (afmesh_attention_requests_waiting > 0 or increase(afmesh_attention_preemptions_total[1m]) > 0)
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Requests wait for KV pages at {{ $labels.worker }}, or lose theirs. Add attention workers.

      - alert: AfmeshFfnFailover
        expr: sum without (worker) (max without (instance) (increase(afmesh_attention_ffn_failovers_total[5m]))) > 0
        labels: {severity: warning}
        annotations:
          summary: Links to FFN workers failed in the last five minutes.

      - alert: AfmeshAttentionFailover
        expr: sum without (instance) (increase(afmesh_router_failovers_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests lost their attention worker in the last five minutes.

      - alert: AfmeshRouterDown
        expr: up{job="afmesh"} == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The router at {{ $labels.instance }} cannot be scraped. Without one, no other alert can fire.
